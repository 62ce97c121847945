"""Comparing a model, as it would be served, with transformers in float32."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from wasmllm.config.models import Precision
from wasmllm.inference import Tokens
from wasmllm.models.encoder import EncoderModel
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.loading import load_model
from wasmllm.runners import native
from wasmllm.runners.choice import NativeChoice, choose
from wasmllm.runners.protocol import PAGE_SIZE, Step
from wasmllm.store.catalog import ModelSource

REFERENCE = Precision(dtype="float32", device="cpu")
PREFILL_TOKENS = 256
DECODE_TOKENS = 32

_QUERY = "When should apple trees be pruned?"
_SENTENCES = (
    "An old orchard asks for more patience than skill.",
    "Apple trees are best pruned in late winter, when the leaves are down and the shape of each "
    "branch can be seen against the sky.",
    "Begin with whatever is dead, broken or diseased, and then stand back and look again.",
    "Where two limbs cross, the wind rubs them together until the bark opens, so one of them has "
    "to go.",
    "Take no more than a quarter of the crown in one year.",
    "A tree that is cut too hard answers with a thicket of upright shoots, which bear no fruit "
    "and shade the branches that would.",
    "The farmer who planted these rows in 1952 kept a notebook of every variety, with the date "
    "of its first blossom and the weight of its crop.",
    "His granddaughter found it in a drawer, under a tin of grafting wax, and has since matched "
    "thirty-one of the forty trees to their names.",
    "Bees do most of the remaining work.",
    "They fly when the air is warmer than about twelve degrees, and a single cold week in April "
    "can halve the harvest.",
    "In October the press is carried out of the barn, the neighbours arrive with buckets, and by "
    "evening the whole yard smells of juice.",
    "Nobody has ever agreed on which year made the best cider.",
)

Array = NDArray[np.float32]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def passes(self) -> bool:
        """Written so that a NaN fails."""
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )


@dataclass(frozen=True, slots=True)
class Verdict:
    description: str
    figures: Sequence[Figure]
    packed_file: Path | None
    damaged: str | None
    """A tensor whose bytes in the packed file are not what packing it again gives."""

    @property
    def passes(self) -> bool:
        return self.damaged is None and all(figure.passes for figure in self.figures)


def verify(source: ModelSource, precision: Precision, threads: int) -> Verdict:
    """The bounds lie well beyond honest rounding: they catch a wrong model, not a coarse one."""
    model = load_model(source, precision, threads)
    description, choice = model.description, choose(model.directory, precision)
    packed, damaged, coarse = None, None, False
    if isinstance(choice, NativeChoice):
        packed = native.packed_file(model.directory, choice.quantize)
        damaged = native.damaged(model.directory, choice.quantize, threads)
        coarse = choice.quantize == "int4"
    if isinstance(model, GeneratorModel):
        actual, speeds = _generate(model)
        compare = _compare_logits
    else:
        actual, speeds = _encode(model)
        compare = _compare_scores if model.reranks else _compare_vectors
    del model  # The reference needs the memory.
    reference = load_model(source, REFERENCE, threads)
    if isinstance(reference, GeneratorModel):
        expected = np.asarray(reference.runner.forward([_sample(reference)]))
    else:
        expected, _ = _encode(reference)
    return Verdict(description, [*compare(actual, expected, coarse), *speeds], packed, damaged)


def _sample(model: GeneratorModel) -> Step:
    """The whole sample as one step. An encoder-decoder reads it, and is made to repeat it."""
    text = " ".join(_SENTENCES)
    length = min(PREFILL_TOKENS + DECODE_TOKENS, model.context_length)
    sample = tuple(model.tokenizer.encode(text)[:length])
    prompt = model.prepare(Tokens(sample))
    tokens = (prompt.tokens + sample)[:length] if prompt.attachment else sample
    pages = range(-(-len(tokens) // PAGE_SIZE))
    model.runner.reserve(len(pages))
    return Step(0, tokens, 0, pages, len(tokens), prompt.attachment)


def _generate(model: GeneratorModel) -> tuple[Array, list[Figure]]:
    """Logits from a prefill and then single steps, as in serving, and the speed of each."""
    whole = _sample(model)
    split = max(1, len(whole.tokens) - DECODE_TOKENS)

    def run(start: int, end: int, logits: int) -> Array:
        step = Step(0, whole.tokens[start:end], start, whole.pages, logits, whole.attachment)
        return np.array(model.runner.forward([step]))

    prefilled = run(0, split, split)
    _, prefill_seconds = _timed(lambda: run(0, split, 1))
    later = range(split, len(whole.tokens))
    decoded, decode_seconds = _timed(lambda: [run(start, start + 1, 1) for start in later])
    return np.concatenate([prefilled, *decoded]), [
        Figure("prefill tokens a second", split / prefill_seconds),
        Figure("decode tokens a second", len(later) / decode_seconds),
    ]


def _encode(model: EncoderModel) -> tuple[Array, list[Figure]]:
    prepared = (
        model.prepare_pairs(_QUERY, _SENTENCES) if model.reranks else model.prepare(_SENTENCES)
    )
    inputs = [input for input, _ in prepared]
    model.forward(inputs)  # The first call also pays for reading the weights.
    results, seconds = _timed(lambda: model.forward(inputs))
    return results, [Figure("texts a second", len(inputs) / seconds)]


def _compare_logits(actual: Array, expected: Array, coarse: bool) -> list[Figure]:
    ours, theirs = _log_softmax(actual), _log_softmax(expected)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    agreement = (actual.argmax(axis=1) == expected.argmax(axis=1)).mean()
    return [
        Figure("mean KL divergence", float(divergence), at_most=0.5 if coarse else 0.015),
        Figure("same top token", float(agreement), at_least=0.5 if coarse else 0.85),
    ]


def _compare_vectors(actual: Array, expected: Array, coarse: bool) -> list[Figure]:
    lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    cosine = ((actual * expected).sum(axis=1) / lengths).min()
    return [Figure("worst cosine", float(cosine), at_least=0.9 if coarse else 0.998)]


def _compare_scores(actual: Array, expected: Array, coarse: bool) -> list[Figure]:
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    return [Figure("worst relative score error", float(error), at_most=0.25 if coarse else 0.03)]


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start
