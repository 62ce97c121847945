"""Start-up, the sandbox's cost, and memory."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import WASMLLM, built_guest, model, peak_bytes, serve, worker_of, write_config
from benchmarks.inputs import END_TOKENS, Prompts, model_path
from wasmllm.backends import open_backend
from wasmllm.calls import Deadline, drain
from wasmllm.config.runtime import load_runtime_config
from wasmllm.inference import GenerateRequest, Options, Text, TokenizeRequest
from wasmllm.machine import cache_directory
from wasmllm.runners import native
from wasmllm.runners.protocol import PAGE_SIZE
from wasmllm.store.directory import read_directory

TRANSFORMERS_SCRIPT = """
import sys, torch, transformers
torch.set_num_threads(int(sys.argv[2]))
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3])
chat = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1:]), flush=True)
"""


def run(bench: Bench) -> Iterator[Result]:
    yield _start_up(bench)
    yield _sandbox_cost(bench)
    if sys.platform == "linux":
        yield from _memory(bench)


def _start_up(bench: Bench) -> Result:
    config = write_config(bench, {"360M": model("360M")})
    ours = [*WASMLLM, "run", str(built_guest(bench, "first_word")), "--ai-model", "360M"]
    ours += ["--runtime-config-file", str(config)]
    script = [
        sys.executable,
        "-c",
        TRANSFORMERS_SCRIPT,
        str(model_path("360M")),
        str(bench.threads),
    ]
    _first_output([*script, "float32"])
    theirs = min(([*script, dtype] for dtype in ("float32", "bfloat16")), key=_first_output)
    _first_output(ours)
    sides = (functools.partial(_first_output, command) for command in (ours, theirs))
    times, peer = bench.take_turns(*sides, warm_up=False)
    work = "From `wasmllm run` to the first token, 360M"
    return Result(work, "s", times, peer, "a transformers script", at_most=0.25)


def _first_output(command: Sequence[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        taken = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode())
    return taken


def _request(name: str, prompt: str, tokens: int) -> GenerateRequest:
    """With the sampling that the guest asks for."""
    bias = tuple((token, -100.0) for token in END_TOKENS)
    options = Options(max_tokens=tokens, temperature=0.8, top_k=40, top_p=0.9, logit_bias=bias)
    return GenerateRequest(model=name, tenant="benchmark", prompt=Text(prompt), options=options)


def _sandbox_cost(bench: Bench) -> Result:
    models, prompts = {"360M": model("360M")}, Prompts()
    config = load_runtime_config(write_config(bench, models))
    with serve(bench, models) as host, closing(open_backend(config)) as backend:

        def direct() -> float:
            request = _request("360M", prompts.take(16), 64)
            return seconds(lambda: drain(backend.submit(request), Deadline()))

        # The difference is small beside the noise, so this takes three times the rounds.
        longer = replace(bench, rounds=3 * bench.rounds)
        ours, peer = longer.take_turns(
            lambda: host.generate("360M", prompts.take(16), 64).seconds, direct
        )
    work = "64 tokens through HTTP and a guest, 360M"
    return Result(work, "s", ours, peer, "the back end called directly", at_most=1.03)


def _memory(bench: Bench) -> Iterator[Result]:
    """With an empty cache, so that the worker packs the model first."""
    config = load_runtime_config(write_config(bench, {"1.7B": model("1.7B")}))
    with (
        tempfile.TemporaryDirectory(dir=cache_directory("benchmark-peers")) as cache,
        mock.patch.dict(os.environ, WASMLLM_CACHE_DIR=cache),
        closing(open_backend(config)) as backend,
    ):
        load = TokenizeRequest(model="1.7B", tenant="benchmark", prompt=Text("a"))
        taken = seconds(lambda: backend.submit(load).result(Deadline()))
        worker = worker_of(psutil.Process())
        yield Result("First load of the 1.7B, with packing", "s", [taken])
        yield Result("A worker's peak until then", "MB", [peak_bytes(worker) / 1e6], at_most=250)

        usage = drain(
            backend.submit(_request("1.7B", Prompts().take(512), 8)), Deadline()
        ).outcome.usage
        runner = native.load_generator(read_directory(model_path("1.7B")), "int8", "float16", 1)
        weights = sum(m.rss for m in worker.memory_maps() if Path(m.path).is_relative_to(cache))
        extra = peak_bytes(worker) - weights - usage.total / PAGE_SIZE * runner.page_bytes
    work = "Its peak after 512 tokens, less resident weights and KV"
    yield Result(work, "MB", [extra / 1e6], at_most=250)
