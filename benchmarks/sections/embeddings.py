"""Embeddings beside ONNX Runtime."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import model, serve, write_config
from benchmarks.inputs import PROSE, mixed_texts, model_path
from wasmllm.backends import open_backend
from wasmllm.calls import Deadline
from wasmllm.config.runtime import load_runtime_config
from wasmllm.inference import EmbedRequest

Embed = Callable[[Sequence[str]], NDArray[np.float32]]

QUERY = "How do bees tell each other where the flowers are?"


class Onnx:
    """Tokenises, sorts by length, pads each batch and pools, all in the caller's process."""

    def __init__(self, file: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads spin while it works, and must not go on doing so in our turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._tokenizer = tokenizers.Tokenizer.from_file(
            str(model_path("MiniLM") / "tokenizer.json")
        )
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)

    def embed(self, texts: Sequence[str], batch_size: int) -> NDArray[np.float32]:
        encoded = [self._tokenizer.encode(text).ids for text in texts]
        order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(encoded[index])] = encoded[index]
            mask = (ids > 0).astype(np.int64)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            states = self._session.run(None, feed)[0]
            vectors[batch] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))

    def at_its_fastest(self, texts: Sequence[str]) -> Embed:
        ways = [functools.partial(self.embed, batch_size=size) for size in (4, 8, 16, 32)]
        return min(ways, key=lambda embed: seconds(lambda: embed(texts)))


def run(bench: Bench) -> Iterator[Result]:
    bench.notes.append(f"The peer is ONNX Runtime {onnxruntime.__version__}.")
    texts, models = mixed_texts(192), {"MiniLM": model("MiniLM")}
    peers = {
        "ONNX Runtime float32": Onnx("model.onnx", bench.threads).at_its_fastest(texts),
        "ONNX Runtime int8": Onnx("model_quantized.onnx", bench.threads).at_its_fastest(texts),
    }
    exact, quantized = peers.values()

    def compare(
        work: str, ours: Embed, batch: Sequence[str], target: float | None
    ) -> Iterator[Result]:
        sides = (functools.partial(_rate, side, batch) for side in (ours, exact, quantized))
        rates, *theirs = bench.take_turns(*sides)
        for name, peer, at_least in zip(peers, theirs, (target, None), strict=True):
            yield Result(
                work, "texts/s", rates, peer, name, at_least=at_least, charted=bool(at_least)
            )

    with serve(bench, models) as host:
        ours = functools.partial(host.embed, "MiniLM")
        yield from compare("192 texts of mixed lengths, MiniLM", ours, texts, 1.5)
        yield from compare("One short query, MiniLM", ours, [QUERY], 1.0)
        words = sorted(set(PROSE.split()))
        for title, batch in (("the 192 texts", texts), (f"{len(words)} single words", words)):
            reference = exact(batch)
            mine, its = (
                [float((side(batch) * reference).sum(axis=1).min())] for side in (ours, quantized)
            )
            work = f"Worst cosine to float32 of {title}"
            yield Result(work, "", mine, its, "ONNX Runtime int8", "none", at_least=0.999)

    with serve(bench, models, flags=["--max-instance-reuse-count=100000"]) as host:
        ours = functools.partial(host.embed, "MiniLM")
        yield from compare("One short query, on a reused instance", ours, [QUERY], 1.0)

    with closing(open_backend(load_runtime_config(write_config(bench, models)))) as backend:

        def direct(batch: Sequence[str]) -> NDArray[np.float32]:
            request = EmbedRequest(model="MiniLM", tenant="benchmark", texts=tuple(batch))
            return backend.submit(request).result(Deadline()).vectors

        yield from compare("One short query, without HTTP and a guest", direct, [QUERY], None)


def _rate(embed: Embed, texts: Sequence[str]) -> float:
    repeats = max(50 // len(texts), 1)
    return len(texts) * repeats / seconds(lambda: [embed(texts) for _ in range(repeats)])
