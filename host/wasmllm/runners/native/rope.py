"""The frequencies of rotary position embeddings, under the key names of transformers 4 and 5."""

import math

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels.interface import MAX_HEAD_SIZE
from wasmllm.runners.native.checkpoint import Settings, Uncovered

_TRAINED = "original_max_position_embeddings"

Rope = tuple[NDArray[np.float32], float]
"""Radians a position for each pair of a head's values, and a factor on the rotated values."""


def read_rope(config: Settings, head_size: int, *, partial: bool = False) -> Rope:
    """Only a `partial` architecture may leave some of each head as it is."""
    config.ignore("rope_parameters")
    rope = config.nested("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    config.expect(rope_interleaved=False)
    if partial:
        share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
        head_size = int(head_size * min(share, 2))
    else:
        config.expect(partial_rotary_factor=1)
    return _frequencies(config, rope, head_size, config.number("rope_theta", 10_000), partial)


def read_layer_rope(
    config: Settings, kind: str, head_size: int, theta: float, *, scaled: bool = False
) -> Rope:
    """For one of the `layer_types`. `scaled` says whether `rope_scaling` concerns it."""
    kinds = config.nested("rope_parameters")
    kinds.ignore("full_attention", "sliding_attention")
    kinds.check_all_read()
    rope = kinds.nested(kind)
    if scaled and config.get("rope_scaling"):
        theta, rope = rope.number("rope_theta", theta), config.nested("rope_scaling")
    return _frequencies(config, rope, head_size, theta, partial=False)


def _frequencies(
    config: Settings, rope: Settings, head_size: int, theta: float, partial: bool
) -> Rope:
    if not partial:
        rope.expect(partial_rotary_factor=1)
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        raise Uncovered(f"the native runner does not rotate {head_size} values of its heads")
    context_length = config.size("max_position_embeddings", 2048)
    theta = rope.number("rope_theta", theta)
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    scale = 1.0

    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            turns = frequencies * _trained_length(rope, context_length) / math.tau
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            if high <= low:
                raise rope.unknown("high_freq_factor")
            frequencies = _stretch(
                frequencies, rope.number("factor"), (high - turns) / (high - low)
            )
        case "yarn" if theta > 1:
            factor, trained = rope.number("factor"), _trained_length(rope, context_length)
            low, high = (
                head_size / 2 * math.log(trained / (turns * math.tau), theta)
                for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
            )
            if rope.flag("truncate", default=True):
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_size - 1)
            shares = (np.arange(head_size // 2) - low) / (high - low or 0.001)
            frequencies = _stretch(frequencies, factor, shares)
            scale = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        case "longrope" | "su":
            # The long factors are for positions past the trained length, where a context ends.
            rope.ignore("long_factor")
            frequencies /= _divisors(rope, "short_factor", len(frequencies))
            trained = config.size(_TRAINED, _trained_length(rope, context_length))
            factor = max(rope.number("factor", context_length / trained), 1)
            scale = rope.number(
                "attention_factor", math.sqrt(1 + math.log(factor, max(trained, 2)))
            )
        case _:
            raise rope.unknown("type" if rope.get("rope_type") is None else "rope_type")
    rope.check_all_read()
    return frequencies.astype(np.float32), scale


def _trained_length(rope: Settings, context_length: int) -> int:
    return rope.size(_TRAINED, context_length)


def _divisors(rope: Settings, key: str, count: int) -> list[float]:
    values = rope.get(key)
    if not isinstance(values, list) or len(values) != count:
        raise rope.unknown(key)
    return [Settings({key: value}).number(key) for value in values]


def _stretch(
    frequencies: NDArray[np.float64], factor: float, shares: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Slow each frequency by `factor` where its share is 1, and not at all where it is 0."""
    return frequencies * (1 + np.clip(shares, 0, 1) * (1 / factor - 1))
