"""Decoding that the guest programs, and embeddings in bulk."""

import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Result
from benchmarks.inputs import Prompts, model_path
from tests.support.tiny_models import copy_model, edit_json
from wasmllm.building import build_guest

GUEST = Path(__file__).parents[1] / "guests" / "programmed" / "app.py"
PROMPT_TOKENS = 128
TOKENS = 48
LENGTHS, STEPS = (16, 2000, 8000), 160
TEXTS = [f"Text number {number}." for number in range(256)]

Ask = Callable[..., tuple[float, Any]]


def run(bench: Bench) -> Iterator[Result]:
    prompts = Prompts()
    with _guest(bench) as ask:

        def each_token(loop: str) -> float:
            seconds, tokens = ask(loop, "generator", prompts.take(PROMPT_TOKENS), TOKENS)
            return 1000 * seconds / len(tokens)

        def all_vectors(form: str) -> float:
            return 1000 * ask(form, TEXTS)[0]

        loops = ("guest_loop", "host_loop")
        _require_same_result(ask, loops, "generator", prompts.take(PROMPT_TOKENS), TOKENS)
        longer_run = replace(bench, rounds=3 * bench.rounds)  # The margin is within the noise.
        ours, peer = longer_run.take_turns(*(partial(each_token, loop) for loop in loops))
        work = "A greedy token chosen by the guest, 360M"
        yield Result(work, "ms", ours, peer, "the host's loop", at_most=1.1)

        short, *longer = bench.take_turns(*(partial(_overhead, ask, length) for length in LENGTHS))
        for length, ours in zip(LENGTHS[1:], longer, strict=True):
            work = f"What a guest's step adds to the host's, after {length:,} tokens, tiny model"
            yield Result(work, "ms", ours, short, f"after {LENGTHS[0]}")

        forms = ("packed_vectors", "listed_vectors")
        _require_same_result(ask, forms, TEXTS)
        ours, peer = bench.take_turns(*(partial(all_vectors, form) for form in forms))
        work = f"{len(TEXTS)} vectors of 384 into a Python guest's lists"
        yield Result(work, "ms", ours, peer, "as list<list<f32>>")


def _overhead(ask: Ask, length: int) -> float:
    """In milliseconds. Attention grows with the length too, but alike in both loops."""
    prompt = random.Random(length).choices(range(100, 400), k=length)
    guest, host = (ask(loop, "tiny", prompt, STEPS) for loop in ("guest_loop", "host_loop"))
    if guest[1] != host[1] or len(host[1]) != STEPS:
        raise RuntimeError(f"the loops did not give the same {STEPS} tokens")
    return 1000 * (guest[0] - host[0]) / STEPS


def _tiny_model(path: Path) -> Path:
    """With room for the longest context, and no token that ends a text."""
    copy_model("llama", path)
    edit_json(path / "config.json", max_position_embeddings=8192, eos_token_id=None)
    edit_json(path / "generation_config.json", eos_token_id=None)
    edit_json(path / "tokenizer_config.json", eos_token=None)
    return path


def _require_same_result(ask: Ask, names: tuple[str, str], *arguments: object) -> None:
    first, second = (ask(name, *arguments)[1] for name in names)
    if first != second:
        raise RuntimeError(f"{' and '.join(names)} gave different results")


@contextmanager
def _guest(bench: Bench) -> Iterator[Ask]:
    component, config = bench.scratch / "app.wasm", bench.scratch / "runtime-config.toml"
    build_guest(GUEST, component)
    config.write_text(
        f"""
        [models.generator]
        path = {json.dumps(str(model_path("360M")))}
        threads = {bench.threads}
        speculation = false
        [models.tiny]
        path = {json.dumps(str(_tiny_model(bench.scratch / "tiny")))}
        threads = 1
        speculation = false
        [models.encoder]
        path = {json.dumps(str(model_path("MiniLM")))}
        """
    )
    command = [sys.executable, "-m", "wasmllm", "run", str(component), "--log-level=warning"]
    command += [f"--ai-model={name}" for name in ("generator", "tiny", "encoder")]
    command += [f"--runtime-config-file={config}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def ask(*request: object) -> tuple[float, Any]:
            assert run.stdout is not None
            print(json.dumps(request), file=run.stdin, flush=True)
            seconds, result = json.loads(run.stdout.readline())
            return seconds, result

        yield ask
