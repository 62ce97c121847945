"""Embeddings beside the fastest peer."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from benchmarks.harness import Bench, Result, items_a_second
from benchmarks.host import model, serve, write_config
from benchmarks.inputs import PROSE, model_path, passages, tokenizer
from benchmarks.limits import Limits, embedding_cost
from benchmarks.peers import onnx
from benchmarks.peers.encoder import BATCH_SIZES, Encoder
from benchmarks.peers.openvino import OpenVino
from benchmarks.race import race
from wasmllm.backends import open_backend
from wasmllm.calls import Deadline
from wasmllm.config.runtime import load_runtime_config
from wasmllm.inference import EmbedRequest

Embed = Callable[[Sequence[str]], NDArray[np.float32]]
Peers = Mapping[str, Callable[[Sequence[str], int], float]]
"""Each gives its rate for some texts, in batches of a size."""

NAME, FLOAT32, INT8 = "MiniLM", "ONNX Runtime float32", "ONNX Runtime int8"
QUERY = ["How do bees tell each other where the flowers are?"]
SHORT, LONG = passages(256, 3, 24), passages(48, 250, 251)


def run(bench: Bench) -> Iterator[Result]:
    plain, quantized = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
        for file in ("model", "model_quantized")
    )
    vocabulary, openvino = str(model_path(NAME) / "tokenizer.json"), OpenVino(bench.threads)
    exact, rough = (onnx.encoder(file, vocabulary, bench.threads) for file in (plain, quantized))
    bench.notes.append(
        f"The peers are ONNX Runtime {onnx.VERSION} and OpenVINO {openvino.version}."
    )
    with ExitStack() as stack:
        peers = {FLOAT32: exact.rate, INT8: rough.rate}
        for precision in openvino.precisions:
            encoder = stack.enter_context(openvino.encoder(plain, vocabulary, precision))
            peers[f"OpenVINO {precision}"] = encoder
        compare, models = functools.partial(_compare, bench, Limits(bench)), {NAME: model(NAME)}

        with serve(bench, models) as host:
            ours = functools.partial(host.embed, NAME)
            yield compare(f"{len(SHORT)} short texts", ours, peers, SHORT, 1.4)
            yield compare(f"{len(LONG)} texts of 256 tokens", ours, peers, LONG, 1.4)
            yield from _cosines(ours, exact, rough)
            yield compare("One short query", ours, peers, QUERY)

        with serve(bench, models, flags=["--max-instance-reuse-count=100000"]) as host:
            ours = functools.partial(host.embed, NAME)
            yield compare("One short query, on a reused instance", ours, peers, QUERY)
            yield compare("… beside float32", ours, {FLOAT32: exact.rate}, QUERY, 1)

        config = load_runtime_config(write_config(bench, models))
        backend = stack.enter_context(closing(open_backend(config)))

        def direct(texts: Sequence[str]) -> NDArray[np.float32]:
            request = EmbedRequest(model=NAME, tenant="benchmark", texts=tuple(texts))
            return backend.submit(request).result(Deadline()).vectors

        yield compare("One short query, without HTTP and a guest", direct, peers, QUERY)


def _compare(
    bench: Bench,
    limits: Limits,
    work: str,
    ours: Embed,
    peers: Peers,
    texts: Sequence[str],
    target: float | None = None,
) -> Result:
    mine, fastest = functools.partial(items_a_second, ours, texts), {}
    for name, peer in peers.items():
        peer(texts[:8], 1)
        ways = [functools.partial(peer, texts, size) for size in BATCH_SIZES if size <= len(texts)]
        fastest[name] = max(ways, key=lambda way: way())
    mine()
    encoded = (tokenizer(NAME).encode_text(text, add_special_tokens=True) for text in texts)
    cost = embedding_cost(NAME, [min(len(text.ids), 256) for text in encoded])
    return race(bench, work, "texts/s", mine, fastest, limits.bound(cost), target)


def _cosines(ours: Embed, exact: Encoder, rough: Encoder) -> Iterator[Result]:
    words = sorted(set(PROSE.split()))
    for title, texts in (("those texts", SHORT + LONG), (f"{len(words)} single words", words)):
        reference = exact.embed(texts)
        mine, its = (
            [float((side(texts) * reference).sum(axis=1).min())] for side in (ours, rough.embed)
        )
        yield Result(f"Worst cosine to float32 of {title}", "", mine, its, INT8, "none", 0.999)
