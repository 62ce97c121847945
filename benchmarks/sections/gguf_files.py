"""GGUF files, beside llama.cpp on the same file."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Result
from benchmarks.host import Host, peak_bytes, serve, worker_of
from benchmarks.inputs import Prompts, model_path, prose_tokens
from benchmarks.loss import Logits, measure_loss, native_logits
from benchmarks.peers.llama import Llama, load_model, quantized_file, system_info
from wasmllm.config.models import Precision
from wasmllm.models import loading
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import PAGE_SIZE, Step
from wasmllm.store.catalog import ModelSource

MODEL, TYPES = "1.7B", ("Q8_0", "Q4_K_M")
PROMPT, STEPS, PREFILL, SAMPLE = 16, 16, 128, 256


def run(bench: Bench) -> Iterator[Result]:
    bench.notes.append(
        f"SmolLM2-{MODEL}, quantised by the peer, which is {system_info()}. KL is against the "
        f"file's own values in float32, over {SAMPLE} tokens."
    )
    for kind in TYPES:
        yield from speed_and_memory(bench, kind)
    for kind in TYPES:
        yield loss(bench, kind)


def speed_and_memory(bench: Bench, kind: str) -> Iterator[Result]:
    file, prompts, theirs = _file(kind), Prompts(), load_model(MODEL, kind)
    with ExitStack() as stack:
        host = stack.enter_context(serve(bench, {kind: {"path": str(file), "speculation": False}}))
        host.generate(kind, prompts.take(PROMPT), 2)
        paths = [
            Llama(theirs, bench.threads, length=256, flash_attention=on) for on in (False, True)
        ]
        peers = [stack.enter_context(closing(peer)) for peer in paths]
        for title, ours, peer_rate, target in (
            ("Decode", _our_decode, _their_decode, 1),
            (f"Prefill of {PREFILL}", _our_prefill, _their_prefill, None),
        ):
            rates, peer_rates = bench.take_turns(
                functools.partial(ours, host, kind, prompts),
                functools.partial(peer_rate, max(peers, key=peer_rate)),
                warm_up=False,
            )
            work = f"{title}, {kind}"
            yield Result(work, "tokens/s", rates, peer_rates, "llama.cpp", at_least=target)
            if target and sys.platform == "linux":
                sizes = [peak_bytes(worker_of(host.process)) / 1e6], [file.stat().st_size / 1e6]
                yield Result(f"The worker's peak, {kind}", "MB", *sizes, "the file", at_most=1.3)


def loss(bench: Bench, kind: str) -> Result:
    file, tokens = _file(kind), prose_tokens(SAMPLE)
    reference = _dequantized_logits(file, tokens, bench.threads)
    with closing(Llama(load_model(MODEL, kind), bench.threads, length=SAMPLE)) as peer:
        both = native_logits(file, tokens, "int8", "float16", bench.threads), peer.logits(tokens)
    ours, theirs = ([measure_loss(logits, reference, tokens).divergence] for logits in both)
    return Result(f"Mean KL, {kind}", "nats", ours, theirs, "llama.cpp", "none", at_most=0.005)


def _file(kind: str) -> Path:
    return quantized_file(model_path(MODEL), kind)


def _our_decode(host: Host, name: str, prompts: Prompts) -> float:
    return host.generate(name, prompts.take(PROMPT), STEPS + 1).decode_rate


def _our_prefill(host: Host, name: str, prompts: Prompts) -> float:
    answer = host.generate(name, prompts.take(PREFILL), 1)
    return answer.prompt_tokens / answer.seconds


def _their_decode(peer: Llama) -> float:
    peer.prefill(prose_tokens(PROMPT))
    return STEPS / peer.decode(prose_tokens(STEPS, PROMPT), PROMPT)


def _their_prefill(peer: Llama) -> float:
    return PREFILL / peer.prefill(prose_tokens(PREFILL))


def _dequantized_logits(file: Path, tokens: list[int], threads: int) -> Logits:
    """transformers, on what the `gguf` package makes of the blocks."""
    model = loading.load_model(ModelSource(file), Precision(dtype="float32", device="cpu"), threads)
    assert isinstance(model, GeneratorModel)
    pages = range(len(tokens) // PAGE_SIZE + 1)
    model.runner.reserve(len(pages))
    return np.asarray(model.runner.forward([Step(0, tokens, 0, pages, len(tokens))]), np.float32)
