"""Runs in OpenVINO's environment: a line of arguments in, and a line with the result out."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.peers import Work
from benchmarks.peers.encoder import Encoder


def describe() -> Callable[[], tuple[str, str]]:
    precision = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return lambda: (openvino.__version__.partition("-")[0], precision)


def generate(
    directory: str, precision: str, threads: int, fields: dict[str, Any]
) -> Callable[[list[int]], float]:
    work, scheduler = Work(**fields), openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, False
    scheduler.max_num_batched_tokens = 2048  # Faster on long prompts than the default.
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        directory, scheduler, "CPU", _properties(precision, threads)
    )

    def times(prompt: list[int], steps: int) -> tuple[float, float]:
        settings = openvino_genai.GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True)
        ids, start = openvino.Tensor(np.array([prompt], np.int64)), time.perf_counter()
        streams = [pipeline.add_request(index, ids, settings) for index in range(work.streams)]
        while not streams[-1].can_read():
            pipeline.step()
        first = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        end = time.perf_counter()
        assert len(streams[-1].read_all()[0].generated_ids) == steps + 1
        return first - start, end - first

    times(list(range(100, 100 + min(work.prompt, 256))), min(work.steps, 2))
    return lambda prompt: work.rate(*times(prompt, work.steps))


def embed(file: str, precision: str, threads: int, tokenizer: str) -> Callable[..., float]:
    model = openvino.Core().compile_model(file, "CPU", _properties(precision, threads))
    return Encoder(lambda feed: model(feed, share_outputs=True)[0], tokenizer).rate


def _properties(precision: str, threads: int) -> dict[str, object]:
    return {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}


if __name__ == "__main__":
    job, *settings = json.loads(sys.argv[1])
    answer = globals()[job](*settings)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), flush=True)
