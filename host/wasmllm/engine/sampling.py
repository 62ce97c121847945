"""From one row of logits to one token."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Options

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]

_LANES = 512
_NUCLEUS_GUESSES = (64, 512, 4096)
_LARGEST = float(np.finfo(np.float32).max)


def best_tokens(logits: Logits, count: int) -> Ids:
    """The ids of the highest logits, highest first, and the lower id first among equals."""
    whole = len(logits) // _LANES * _LANES
    if not count:
        return np.empty(0, np.intp)
    if count == 1:
        return np.array([logits.argmax()])
    if count >= len(logits):
        return np.argsort(-logits, kind="stable")
    # The count-th highest of the lanes' maxima bounds the answer from below, for one quick pass
    # over the vocabulary where a partition takes ten times as long.
    lanes = whole and count <= _LANES // 4
    peaks = logits[:whole].reshape(-1, _LANES).max(axis=0) if lanes else logits
    ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def log_normaliser(logits: Logits) -> float:
    """What to subtract from a logit to get its log-probability."""
    peak = logits.max()
    _require_finite(peak)
    weights = logits - peak
    return float(peak) + math.log(np.exp(weights, out=weights).sum())


class Sampler:
    """One request's penalties and random stream. It draws once a token, whatever the batch."""

    def __init__(self, options: Options) -> None:
        self._options = options
        seed = None if options.seed is None else options.seed % (1 << 64)
        self._random = np.random.default_rng(seed) if options.temperature > 0 else None
        self._counts: Counter[int] = Counter()
        bias = dict(options.logit_bias)
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

    def sample(self, logits: Logits, history: Sequence[int]) -> int:
        """Choose the token that follows `history`. Overwrites the logits."""
        self._adjust(logits, history)
        token = int(logits.argmax())
        if logits[token] == -np.inf:
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                "the constraint, banned words and logit bias together allow no token; loosen one",
            )
        _require_finite(logits[token])
        if self._random is not None:
            ids, weights = self._shortlist(logits, logits[token])
            cumulative = np.cumsum(weights, dtype=np.float64)
            token = int(cumulative.searchsorted(self._random.random() * cumulative[-1], "right"))
            token = token if ids is None else int(ids[token])
        self._counts[token] += 1
        return token

    def _adjust(self, logits: Logits, history: Sequence[int]) -> None:
        options = self._options
        if options.repeat_last_n and options.repeat_penalty != 1:
            recent = np.array(history[-options.repeat_last_n :], np.intp)
            values, penalty = logits[recent], options.repeat_penalty
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            seen = np.fromiter(self._counts, np.intp)
            logits[seen] -= options.presence_penalty + options.frequency_penalty * counts
        if len(self._biased):
            logits[self._biased] += self._bias

    def _shortlist(self, logits: Logits, peak: np.float32) -> tuple[Ids | None, Logits]:
        """The tokens left by top-k, top-p and min-p, in that order, with unnormalised weights."""
        options = self._options
        ids = best_tokens(logits, options.top_k) if options.top_k else None
        scale = np.float32(min(1 / options.temperature, _LARGEST))
        with np.errstate(over="ignore"):
            weights: Logits = np.exp(((logits if ids is None else logits[ids]) - peak) * scale)
        if options.top_p < 1:
            kept = _nucleus(weights, options.top_p)
            ids, weights = (kept if ids is None else ids[kept]), weights[kept]
        if options.min_p > 0:
            kept = np.flatnonzero(weights >= options.min_p)
            ids, weights = (kept if ids is None else ids[kept]), weights[kept]
        return ids, weights


def _nucleus(weights: Logits, share: float) -> Ids:
    """The fewest, heaviest entries that hold `share` of the weight. Most need no full sort."""
    target = share * float(weights.sum())
    for count in (*_NUCLEUS_GUESSES, len(weights)):
        ids = best_tokens(weights, count)
        cumulative = np.cumsum(weights[ids], dtype=np.float64)
        if cumulative[-1] >= target:
            break
    return ids[: cumulative.searchsorted(target) + 1]


def _require_finite(peak: np.float32) -> None:
    if not np.isfinite(peak):
        raise InferenceError(
            ErrorKind.RUNTIME,
            'the model\'s logits are not finite; try `dtype = "float32"`, or check its weights '
            "with `wasmllm models verify`",
        )
