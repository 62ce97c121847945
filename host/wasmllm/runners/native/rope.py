"""The frequencies of rotary position embeddings, under the key names of transformers 4 and 5."""

import math

import numpy as np
from numpy.typing import NDArray

from wasmllm.runners.native.checkpoint import Settings


def read_rope(
    config: Settings, head_size: int, context_length: int
) -> tuple[NDArray[np.float32], float]:
    """Radians a position for each pair of a head's values, and a factor on the rotated values."""
    old, new = config.get("rope_scaling"), config.get("rope_parameters", {})
    if not isinstance(old or new, dict):
        raise config.unknown("rope_scaling" if old else "rope_parameters")
    rope = Settings(old or new)
    config.expect(partial_rotary_factor=1, rope_interleaved=False)
    rope.expect(partial_rotary_factor=1)
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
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
        case _:
            raise rope.unknown("rope_type" if "rope_type" in rope else "type")
    rope.check_all_read()
    return frequencies.astype(np.float32), scale


def _trained_length(rope: Settings, context_length: int) -> int:
    return rope.size("original_max_position_embeddings", context_length)


def _stretch(
    frequencies: NDArray[np.float64], factor: float, shares: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Slow each frequency by `factor` where its share is 1, and not at all where it is 0."""
    return frequencies * (1 + np.clip(shares, 0, 1) * (1 / factor - 1))
