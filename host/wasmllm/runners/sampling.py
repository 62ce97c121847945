"""Choosing and scoring tokens on the CPU, for any runner whose logits are there."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Options
from wasmllm.runners.protocol import Ids, Pick, Picked, Sampling

Logits = NDArray[np.float32]

_LANES = 512
_NUCLEUS_GUESSES = (64, 512, 4096)
_LARGEST = float(np.finfo(np.float32).max)


def pick(logits: Logits, picks: Sequence[Pick]) -> list[Picked | Exception]:
    results: list[Picked | Exception] = []
    for row, token, alternatives in picks:
        try:
            results.append(_pick(logits[row], token, alternatives))
        except Exception as error:
            results.append(error)
    return results


def _pick(logits: Logits, token: Sampling | int | None, alternatives: int | None) -> Picked:
    if isinstance(token, Sampling):
        token = _sample(logits if alternatives is None else logits.copy(), token)
    ids = [] if token is None else [token]
    if alternatives is None:
        return Picked(ids)
    ids += best_tokens(logits, alternatives).tolist()
    normaliser = log_normaliser(logits)
    return Picked(ids, (logits[ids].astype(np.float64) - normaliser).tolist())


def best_tokens(logits: Logits, count: int) -> Ids:
    """The ids of the highest logits, highest first, and the lower id first among equals."""
    whole = len(logits) // _LANES * _LANES
    if not count:
        return np.empty(0, np.intp)
    if count == 1:
        return np.array([logits.argmax()])
    if count >= len(logits):
        return _in_order(logits)
    # The count-th highest of the lanes' maxima bounds the answer from below, for one quick pass
    # over the vocabulary where a partition takes ten times as long.
    lanes = whole and count <= _LANES // 4
    peaks = logits[:whole].reshape(-1, _LANES).max(axis=0) if lanes else logits
    ids: Ids = (logits >= np.partition(peaks, -count)[-count]).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _in_order(logits: Logits) -> Ids:
    """A stable sort is far slower than one of integers that hold both value and id."""
    bits = (0 - logits).astype(np.float32, copy=False).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(logits))
    keys.sort()
    return (keys & 0xFFFFFFFF).astype(np.intp, copy=False)


def log_normaliser(logits: Logits) -> float:
    """What to subtract from a logit to get its log-probability."""
    peak = logits.max()
    require_finite(peak)
    weights = logits - peak
    return float(peak) + math.log(np.exp(weights, out=weights).sum())


def _sample(logits: Logits, sampling: Sampling) -> int:
    _adjust(logits, sampling)
    token = int(logits.argmax())
    require_a_choice(peak := logits[token])
    if sampling.draw is None:
        return token
    ids, weights = _shortlist(logits, peak, sampling.options)
    cumulative = weights.cumsum(dtype=np.float64)
    token = int(cumulative.searchsorted(sampling.draw * cumulative[-1], "right"))
    return token if ids is None else int(ids[token])


def _adjust(logits: Logits, sampling: Sampling) -> None:
    options, (biased, bias) = sampling.options, sampling.bias
    for mask in sampling.allowed:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf
    for ids in sampling.banned:
        logits[ids] = -np.inf
    if options.repeat_last_n and options.repeat_penalty != 1:
        recent = np.array(sampling.history[-options.repeat_last_n :], np.intp)
        values, penalty = logits[recent], options.repeat_penalty
        logits[recent] = np.where(values > 0, values / penalty, values * penalty)
    if options.presence_penalty or options.frequency_penalty:
        counts = np.fromiter(sampling.counts.values(), np.float32)
        seen = np.fromiter(sampling.counts, np.intp)
        logits[seen] -= options.presence_penalty + options.frequency_penalty * counts
    if len(biased):
        logits[biased] += bias


def _shortlist(logits: Logits, peak: np.float32, options: Options) -> tuple[Ids | None, Logits]:
    """The tokens left by top-k, top-p and min-p, in that order, with unnormalised weights."""
    ids = best_tokens(logits, options.top_k) if options.top_k else None
    scale = np.float32(inverse_temperature(options))
    with np.errstate(over="ignore"):
        weights: Logits = np.exp(((logits if ids is None else logits[ids]) - peak) * scale)
    if options.top_p < 1:
        target = options.top_p * float(weights.sum())
        if ids is None:
            weights = weights[ids := _heaviest(weights, target)]
        count = weights.cumsum(dtype=np.float64).searchsorted(target) + 1
        ids, weights = ids[:count], weights[:count]
    if options.min_p > 0:
        kept = np.flatnonzero(weights >= options.min_p)
        ids, weights = (kept if ids is None else ids[kept]), weights[kept]
    return ids, weights


def _heaviest(weights: Logits, target: float) -> Ids:
    """Enough entries to weigh `target` together, heaviest first. Most need no full sort."""
    for count in _NUCLEUS_GUESSES:
        ids = best_tokens(weights, count)
        if weights[ids].sum(dtype=np.float64) >= target:
            return ids
    return _in_order(weights)


def inverse_temperature(options: Options) -> float:
    return min(1 / options.temperature, _LARGEST)


def require_a_choice(peak: float | np.float32) -> None:
    if peak == -math.inf:
        raise InferenceError(
            ErrorKind.INVALID_INPUT,
            "the constraint, banned words and logit bias together allow no token; loosen one",
        )
    require_finite(peak)


def require_finite(peak: float | np.float32) -> None:
    if not math.isfinite(peak):
        raise InferenceError(
            ErrorKind.RUNTIME,
            'the model\'s logits are not finite; try `dtype = "float32"`, or check its weights '
            "with `wasmllm models verify`",
        )
