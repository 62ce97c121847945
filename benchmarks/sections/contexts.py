"""Decoding that the guest programs, and embeddings in bulk."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Result
from benchmarks.inputs import PROSE, model_path
from wasmllm.building import build_guest

GUEST = Path(__file__).parents[1] / "guests" / "programmed" / "app.py"
PROMPT = " ".join(PROSE.split()[:100])
TOKENS = 48
TEXTS = [f"Text number {number}." for number in range(256)]

Ask = Callable[..., tuple[float, Any]]


def run(bench: Bench) -> Iterator[Result]:
    with _guest(bench) as ask:
        # Both loops start after the prompt has been read. The cache holds no logits, so each runs
        # the model once for every token, however often it has seen the same text.
        ours, peer = _compare(bench, ask, ["guest_loop", "host_loop"], PROMPT, TOKENS)
        work = f"{TOKENS} greedy tokens chosen by the guest, 360M"
        yield Result(work, "ms", ours, peer, "the host's loop", at_most=1.1)

        ours, peer = _compare(bench, ask, ["packed_vectors", "listed_vectors"], TEXTS)
        work = f"{len(TEXTS)} vectors of 384 into a Python guest's lists"
        yield Result(work, "ms", ours, peer, "as list<list<f32>>")


def _compare(bench: Bench, ask: Ask, names: list[str], *arguments: object) -> list[list[float]]:
    """Each side's milliseconds. The sides must give the same result."""
    sides = bench.take_turns(*(partial(ask, name, *arguments) for name in names))
    if len({json.dumps(result) for side in sides for _, result in side}) != 1:
        raise RuntimeError(f"{' and '.join(names)} gave different results")
    return [[seconds * 1000 for seconds, _ in side] for side in sides]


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
        [models.encoder]
        path = {json.dumps(str(model_path("MiniLM")))}
        """
    )
    command = [sys.executable, "-m", "wasmllm", "run", str(component), "--log-level=warning"]
    command += ["--ai-model=generator", "--ai-model=encoder", f"--runtime-config-file={config}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def ask(*request: object) -> tuple[float, Any]:
            assert run.stdout is not None
            print(json.dumps(request), file=run.stdin, flush=True)
            seconds, result = json.loads(run.stdout.readline())
            return seconds, result

        yield ask
