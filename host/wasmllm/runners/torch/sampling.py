"""Choosing and scoring tokens where the logits are, as `runners/sampling.py` does on the CPU.

All of a call's work is queued behind the forward pass, and only then does it wait for the few
numbers that come back. Weights are summed as integers, so no sum depends on its order or batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wasmllm.runners.protocol import Ids, Pick, Picked, Sampling
from wasmllm.runners.sampling import inverse_temperature, require_a_choice, require_finite

_ONE = 2.0**42
"""The weight of the likeliest token. Two million such weights still sum within 63 bits."""
_BLOCK = 64
_ROWS_AT_ONCE = 64
"""Bounds the memory for a long text that is scored."""


@dataclass(frozen=True, slots=True)
class DeviceLogits:
    rows: torch.Tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.rows.cpu().numpy(), dtype)


class _Kind(NamedTuple):
    """Picks of one kind take the same operations, so they go together."""

    chooses: bool
    scores: bool
    draws: bool = False
    top_k: bool = False
    top_p: bool = False


def pinned(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy to the device from pinned memory does not wait for the work before it."""
    return values.pin_memory() if device.type == "cuda" else values


@torch.inference_mode()
def pick(logits: torch.Tensor, picks: Sequence[Pick]) -> list[Picked | Exception]:
    """It leaves the logits as they are."""
    kinds: dict[_Kind, list[int]] = defaultdict(list)
    for index, asked in enumerate(picks):
        kinds[_kind(asked)].append(index)
    queued = []
    for kind, indexes in kinds.items():
        for first in range(0, len(indexes), _ROWS_AT_ONCE):
            group = indexes[first : first + _ROWS_AT_ONCE]
            queued.append((group, _queue(logits, [picks[index] for index in group], kind)))
    results: dict[int, Picked | Exception] = {}
    for group, table in queued:
        for index, numbers in zip(group, table.tolist(), strict=True):
            try:
                results[index] = _read(picks[index], numbers)
            except Exception as error:
                results[index] = error
    return [results[index] for index in range(len(picks))]


def _kind(asked: Pick) -> _Kind:
    sampling, scores = asked.token, asked.alternatives is not None
    if not isinstance(sampling, Sampling):
        return _Kind(False, scores)
    if sampling.draw is None:
        return _Kind(True, scores)
    return _Kind(True, scores, True, sampling.options.top_k > 0, sampling.options.top_p < 1)


def _queue(logits: torch.Tensor, picks: list[Pick], kind: _Kind) -> torch.Tensor:
    """A row of numbers for each pick, which `_read` understands."""
    rows = logits.index_select(0, _upload(_checked([p.row for p in picks], len(logits)), logits))
    if kind.chooses:
        samplings = [asked.token for asked in picks if isinstance(asked.token, Sampling)]
        token, peak = _sample(rows.clone() if kind.scores else rows, samplings, kind)
    else:
        given = [asked.token if isinstance(asked.token, int) else 0 for asked in picks]
        token = _upload(_checked(given, rows.shape[1]), rows)[:, None]
        peak = torch.zeros_like(token)
    columns = [token, peak]
    if kind.scores:
        highest = rows.amax(1, keepdim=True)
        total = _whole((rows - highest).exp()).sum(1, keepdim=True)
        values, ids = _best(rows, max(1, *(asked.alternatives or 0 for asked in picks)))
        columns += [highest, total, rows.gather(1, token), ids, values]
    return torch.cat([column.double() for column in columns], dim=1)


def _read(asked: Pick, numbers: list[float]) -> Picked:
    token, peak, *scores = numbers
    require_a_choice(peak)
    ids = [] if asked.token is None else [int(token)]
    if asked.alternatives is None:
        return Picked(ids)
    highest, total, own, *best = scores
    require_finite(highest)
    width = len(best) // 2
    count = min(asked.alternatives, width)
    values = [own] * len(ids) + best[width : width + count]
    normaliser = highest + math.log(total / _ONE)
    return Picked([*ids, *map(int, best[:count])], [value - normaliser for value in values])


def _sample(
    rows: torch.Tensor, samplings: list[Sampling], kind: _Kind
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, and its highest logit once adjusted, as columns."""
    _adjust(rows, samplings)
    if not kind.draws:
        peak, token = rows.max(1, keepdim=True)
        return token, peak
    size, options = rows.shape[1], [sampling.options for sampling in samplings]
    counts = [min(each.top_k, size) for each in options]
    singles = np.array([[(inverse_temperature(o), o.min_p)] for o in options], np.float32)
    doubles = np.array(
        [[(s.draw, s.options.top_p, n)] for s, n in zip(samplings, counts, strict=True)]
    )
    scale, min_p = _upload(singles, rows).unbind(2)
    draw, top_p, top_k = _upload(doubles, rows).unbind(2)
    peak, ids = rows.amax(1, keepdim=True), None
    if kind.top_k:
        rows, ids = _best(rows, max(counts))
        if min(counts) < max(counts):
            places = torch.arange(max(counts), device=rows.device)
            rows = rows.masked_fill(places >= top_k, -math.inf)
    weights = ((rows - peak) * scale).exp()
    if kind.top_p and not kind.top_k:
        weights, ids = weights.sort(dim=1, descending=True, stable=True)
    whole = _whole(weights)
    if kind.top_p:
        cumulative = whole.cumsum(1)
        before = cumulative - whole
        whole *= (before < top_p * cumulative[:, -1:]) | (before == 0)
    if any(each.min_p for each in options):
        whole *= weights >= min_p
    cumulative = whole.cumsum(1)
    total = cumulative[:, -1:]
    target = (draw * total).long().minimum(total - 1)
    # Only logits that are not finite need the clamp, and `_read` refuses those.
    place = torch.searchsorted(cumulative, target, right=True).clamp(max=whole.shape[1] - 1)
    return (place if ids is None else ids.gather(1, place)), peak


def _adjust(rows: torch.Tensor, samplings: list[Sampling]) -> None:
    banned, repeated, seen, biased = (_Changes(rows) for _ in range(4))
    masks: dict[int, NDArray[np.uint8]] = {}
    for row, sampling in enumerate(samplings):
        options = sampling.options
        if sampling.allowed:
            size = -(-rows.shape[1] // 8)
            padded = [
                np.frombuffer(m[:size].ljust(size, b"\0"), np.uint8) for m in sampling.allowed
            ]
            masks[row] = np.bitwise_and.reduce(padded)
        for ids in sampling.banned:
            banned.add(row, ids, -math.inf)
        if options.repeat_last_n and options.repeat_penalty != 1:
            recent = np.array(sampling.history[-options.repeat_last_n :], np.intp)
            repeated.add(row, recent, options.repeat_penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(sampling.counts.values(), np.float32)
            penalties = options.presence_penalty + options.frequency_penalty * counts
            seen.add(row, np.fromiter(sampling.counts, np.intp), penalties)
        biased.add(row, *sampling.bias)
    if masks:
        masked = _upload(np.array([*masks]), rows)
        shifts = torch.arange(8, dtype=torch.uint8, device=rows.device)
        bits = (_upload(np.array([*masks.values()]), rows)[:, :, None] >> shifts & 1).flatten(1)
        rows[masked] = rows[masked].masked_fill(bits[:, : rows.shape[1]] == 0, -math.inf)
    banned.apply(lambda _, nothing: nothing)
    repeated.apply(lambda old, penalty: torch.where(old > 0, old / penalty, old * penalty))
    seen.apply(torch.sub)
    biased.apply(torch.add)


class _Changes:
    """Scattered logits of many rows, each with an operand, to be changed in one go."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._rows = rows
        self._parts: list[tuple[int, Ids, NDArray[np.float32]]] = []

    def add(self, row: int, ids: Ids, operands: NDArray[np.float32] | float) -> None:
        if len(ids):
            self._parts.append((row, ids, np.full(len(ids), operands, np.float32)))

    def apply(self, change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        if self._parts:
            rows, ids, operands = zip(*self._parts, strict=True)
            size, flat = self._rows.shape[1], self._rows.view(-1)
            starts = np.repeat(rows, [*map(len, ids)]) * size
            places = _upload(starts + _checked(np.concatenate(ids), size), flat)
            flat[places] = change(flat[places], _upload(np.concatenate(operands), flat))


def _best(rows: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The highest values and their ids, the lower id first among equals, which `topk` is not."""
    size, ids = rows.shape[1], None
    if count * _BLOCK < size:
        # They all lie in the `count` blocks with the highest peaks, so the rest need no sorting.
        if size % _BLOCK:
            rows = torch.nn.functional.pad(rows, (0, -size % _BLOCK), value=-math.inf)
        peaks = rows.view(len(rows), -1, _BLOCK).amax(2)
        blocks = peaks.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values
        ids = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=rows.device)).flatten(1)
        rows = rows.gather(1, ids)
        ids = ids.clamp(max=size - 1)
    values, order = (part[:, :count] for part in rows.sort(dim=1, descending=True, stable=True))
    return values, order if ids is None else ids.gather(1, order)


def _whole(weights: torch.Tensor) -> torch.Tensor:
    return (weights * _ONE).long()


def _checked(indexes: Sequence[int] | Ids, size: int) -> Ids:
    """A wrong index on the device would reach another's row, or end the process's use of CUDA."""
    checked = np.asarray(indexes, np.intp)
    if checked.min() < 0 or checked.max() >= size:
        raise IndexError(f"an index is outside 0 to {size - 1}")
    return checked


def _upload(values: NDArray[Any], beside: torch.Tensor) -> torch.Tensor:
    return pinned(torch.from_numpy(values), beside.device).to(beside.device, non_blocking=True)
