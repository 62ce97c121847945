"""What quantising loses, against transformers in float32."""

import pydoc_data.topics
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

from benchmarks.harness import Bench, Result
from benchmarks.inputs import PROSE, model_path, prose_tokens, tokenizer
from benchmarks.loss import measure_loss, native_logits, reference_logits
from benchmarks.peers.llama import Llama, load_model, quantized_file
from wasmllm.runners.native import Quantize, packed_file
from wasmllm.store.directory import read_directory

Setting = tuple[Quantize, Literal["float16", "int8"], list[str]]
"""Our weights and KV, and llama.cpp's types of weights to compare them with."""

CALIBRATED = "Q4_K_M"
"""It needs rows of whole multiples of 256, which the smaller models lack."""

SETTINGS: dict[tuple[str, int], list[Setting]] = {
    ("135M", 2048): [
        ("int8", "float16", ["Q8_0"]),
        ("int8", "int8", ["Q8_0"]),
        ("int4", "float16", ["Q4_0"]),
    ],
    ("1.7B", 512): [("int4", "float16", ["Q4_0", CALIBRATED])],
}
CACHES = {"int8": "Q8_0", "float16": "F16"}


def run(bench: Bench) -> Iterator[Result]:
    for (name, length), settings in SETTINGS.items():
        path, tokens = model_path(name), prose_tokens(length)
        reference = reference_logits(path, tokens)
        for quantize, cache, kinds in settings:
            logits = native_logits(path, tokens, quantize, cache, bench.threads)
            ours = measure_loss(logits, reference, tokens)
            for kind in kinds:
                calibration = _calibration(length) if kind == CALIBRATED else ()
                model = load_model(name, kind, calibration)
                peer = Llama(model, bench.threads, length=length, cache_type=CACHES[cache])
                with closing(peer):
                    theirs = measure_loss(peer.logits(tokens), reference, tokens)

                work = f"{name} {quantize}, {cache} KV, {length:,} tokens: mean KL"
                with_matrix = " with an importance matrix" if calibration else ""
                peer_name = f"llama.cpp {kind}{with_matrix}, {CACHES[cache]} KV"
                divergences = [ours.divergence], [theirs.divergence]
                at_most = 1 if (name, kind) == ("1.7B", "Q4_0") else None
                yield Result(work, "nats", *divergences, peer_name, at_most=at_most)
                both = ours, theirs
                rows = {
                    "same top token": ("%", [100 * loss.same_top_token for loss in both]),
                    "rise in perplexity": (
                        "%",
                        [100 * loss.perplexity_ratio - 100 for loss in both],
                    ),
                }
                if calibration:
                    packed = packed_file(read_directory(path), quantize)
                    files = packed, quantized_file(path, kind, calibration)
                    rows["weights on disk"] = "MB", [file.stat().st_size / 1e6 for file in files]
                for title, (unit, (mine, its)) in rows.items():
                    yield Result(f"… {title}", unit, [mine], [its], "llama.cpp", "none")


def _calibration(measured: int) -> tuple[int, ...]:
    """4,096 tokens: the prose after those that are measured, then Python's manual."""
    text = PROSE + pydoc_data.topics.topics["specialnames"]
    return tuple(tokenizer("135M").encode(text)[measured : measured + 4096])
