"""What quantising loses, against transformers in float32."""

from collections.abc import Iterator
from contextlib import closing
from typing import Literal

from benchmarks.harness import Bench, Result
from benchmarks.inputs import model_path, prose_tokens
from benchmarks.llama_peer import Llama, load_model
from benchmarks.loss import measure_loss, native_logits, reference_logits
from wasmllm.runners.native import Quantize

Setting = tuple[Quantize, Literal["float16", "int8"]]

SETTINGS: dict[tuple[str, int], list[Setting]] = {
    ("135M", 2048): [("int8", "float16"), ("int8", "int8"), ("int4", "float16")],
    ("1.7B", 512): [("int4", "float16")],
}
THEIRS = {"int8": "Q8_0", "int4": "Q4_0", "float16": "F16"}


def run(bench: Bench) -> Iterator[Result]:
    for (name, length), settings in SETTINGS.items():
        path, tokens = model_path(name), prose_tokens(length)
        reference = reference_logits(path, tokens)
        for quantize, cache in settings:
            logits = native_logits(path, tokens, quantize, cache, bench.threads)
            ours = measure_loss(logits, reference, tokens)
            model = load_model(name, THEIRS[quantize])
            with closing(
                Llama(model, bench.threads, length=length, cache_type=THEIRS[cache])
            ) as peer:
                theirs = measure_loss(peer.logits(tokens), reference, tokens)

            work = f"{name} {quantize}, {cache} KV, {length:,} tokens"
            peer_name = f"llama.cpp {THEIRS[quantize]}, {THEIRS[cache]} KV"
            divergences = [ours.divergence], [theirs.divergence]
            at_most = 1 if (name, quantize) == ("1.7B", "int4") else None
            yield Result(f"{work}: mean KL", "nats", *divergences, peer_name, at_most=at_most)
            for title, (mine, its) in {
                "same top token": [100 * loss.same_top_token for loss in (ours, theirs)],
                "rise in perplexity": [
                    100 * (loss.perplexity_ratio - 1) for loss in (ours, theirs)
                ],
            }.items():
                yield Result(f"… {title}", "%", [mine], [its], "llama.cpp", "none")
