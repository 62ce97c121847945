"""What quantising costs, against transformers in float32. The tests' quality gates use it too."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wasmllm.runners import native
from wasmllm.runners.protocol import PAGE_SIZE, Step
from wasmllm.store.directory import read_directory

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Loss:
    divergence: float
    """Mean Kullback-Leibler divergence from the reference, in nats."""
    same_top_token: float
    perplexity_ratio: float


def reference_logits(path: Path, tokens: Sequence[int]) -> Logits:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with torch.inference_mode():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0].numpy())


def native_logits(
    path: Path,
    tokens: Sequence[int],
    quantize: native.Quantize,
    kv_cache_dtype: Literal["float16", "int8"],
    threads: int,
) -> Logits:
    runner = native.load_generator(read_directory(path), quantize, kv_cache_dtype, threads)
    pages = range(len(tokens) // PAGE_SIZE + 1)
    runner.reserve(len(pages))
    return runner.forward([Step(0, tokens, 0, pages, len(tokens))])


def measure_loss(logits: Logits, reference: Logits, tokens: Sequence[int]) -> Loss:
    divergences, surprises = [], []
    for actual, expected, following in zip(logits, reference, tokens[1:], strict=False):
        actual, expected = _log_softmax(actual), _log_softmax(expected)
        divergences.append((np.exp(expected) * (expected - actual)).sum())
        surprises.append(expected[following] - actual[following])
    agreement = logits.argmax(axis=1) == reference.argmax(axis=1)
    return Loss(
        float(np.mean(divergences)), float(agreement.mean()), float(np.exp(np.mean(surprises)))
    )


def _log_softmax(row: Logits) -> Logits:
    shifted = row - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
