# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Causal attention that reads KV where it lies, in its pages.

Prefill and decode have one kernel and one tile, and blocks of keys begin at fixed positions. A
large batch merges each segment as it goes. A small one would leave most of the device idle, so its
segments run side by side and a second kernel merges them: the same sums in the same order.
"""

import math

import torch
import triton
import triton.language as tl

from wasmllm.runners import protocol
from wasmllm.runners.torch.fused import batch
from wasmllm.runners.torch.fused.rows import Heads

TILE_QUERIES = 64
"""A run's tokens, times the heads that share their keys."""

_MOST_PARTS = 8192
"""Tokens times segments. It bounds the memory for segments that wait to be merged."""

_QUERIES = tl.constexpr(TILE_QUERIES)
_KEYS = tl.constexpr(64)
_PAGE = tl.constexpr(protocol.PAGE_SIZE)
_SEGMENT = tl.constexpr(batch.SEGMENT)
_RUN_FIELDS = tl.constexpr(batch.RUN_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)
"""Finite, so that a block in which a query sees nothing changes nothing."""


def attend(
    projected: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    out: torch.Tensor,
    tables: batch.Batch,
    heads: Heads,
    window: int,
) -> None:
    """Each token sees `window` positions, of which its own is the last."""
    shape = tables.shape
    apart = shape.segments > 1 and shape.tokens * shape.segments <= _MOST_PARTS
    sums = statistics = None
    if apart:
        parts = shape.tokens * heads.queries * shape.segments
        sums = out.new_empty((parts, heads.padded_size), dtype=torch.float32)
        statistics = out.new_empty((parts, 2), dtype=torch.float32)
    _attend[(shape.runs, heads.shared, shape.segments if apart else 1)](
        projected,
        *kv,
        tables.runs,
        tables.pages,
        out,
        sums,
        statistics,
        window,
        math.log2(math.e) / math.sqrt(heads.size),
        heads.shared,
        heads.group,
        heads.size,
        heads.padded_size,
        num_warps=4,
        num_stages=2,
        enable_fp_fusion=False,
    )
    if apart:
        _merge_segments[(shape.tokens, heads.queries)](
            sums,
            statistics,
            tables.positions,
            out,
            window,
            shape.segments,
            heads.size,
            heads.padded_size,
            num_warps=1,
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["window"])
def _attend(
    projected,
    keys,
    values,
    runs,
    pages,
    out,
    sums,
    statistics,
    window,
    scale,
    SHARED: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    run, shared = runs + tl.program_id(0) * _RUN_FIELDS, tl.program_id(1)
    first_row, length, start = tl.load(run), tl.load(run + 1), tl.load(run + 2)
    pages += tl.load(run + 3)
    begin, end = tl.maximum(start - window + 1, 0) // _KEYS * _KEYS, start + length
    if sums is not None:
        begin = tl.maximum(begin, tl.program_id(2) * _SEGMENT)
        end = tl.minimum(end, (tl.program_id(2) + 1) * _SEGMENT)
    if begin >= end:
        return
    token = tl.arange(0, _QUERIES) // GROUP
    head = shared * GROUP + tl.arange(0, _QUERIES) % GROUP
    row, index = (first_row + token).to(tl.int64), tl.arange(0, PADDED)[None, :]
    real = (token < length)[:, None] & (index < SIZE)
    source = (row * (GROUP + 2) * SHARED + head) * SIZE
    queries = tl.load(projected + source[:, None] + index, real, 0.0)
    keys += shared * SIZE
    values += shared * SIZE
    place = row * GROUP * SHARED + head
    position = start + token
    if sums is not None:
        peak, weight, total = _segment(
            queries, keys, values, pages, position, begin, end, window, scale, SHARED, SIZE
        )
        part = place * tl.num_programs(2) + tl.program_id(2)
        tl.store(sums + part[:, None] * PADDED + index, total, real)
        tl.store(statistics + 2 * part, peak, token < length)
        tl.store(statistics + 2 * part + 1, weight, token < length)
    else:
        peak = tl.full((_QUERIES, 1), _NO_PEAK, tl.float32)
        weight = tl.zeros((_QUERIES, 1), tl.float32)
        total = tl.zeros((_QUERIES, PADDED), tl.float32)
        for edge in range(begin // _SEGMENT * _SEGMENT, end, _SEGMENT):
            low, high = tl.maximum(begin, edge), tl.minimum(end, edge + _SEGMENT)
            its_peak, its_weight, its_total = _segment(
                queries, keys, values, pages, position, low, high, window, scale, SHARED, SIZE
            )
            peak, weight, total = _merged(
                peak, weight, total, its_peak[:, None], its_weight[:, None], its_total
            )
        tl.store(out + place[:, None] * SIZE + index, _mean(total, weight), real)


@triton.jit
def _segment(
    queries,
    keys,
    values,
    pages,
    position,
    begin,
    end,
    window,
    scale,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
):
    """For each query: its highest score, and the sums of its weights and of its weighted values."""
    index = tl.arange(0, queries.shape[1])[None, :]
    peak = tl.full((_QUERIES,), _NO_PEAK, tl.float32)
    weight = tl.zeros((_QUERIES,), tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    for first in range(begin, end, _KEYS):
        at = first + tl.arange(0, _KEYS)
        slot = tl.load(pages + at // _PAGE, at < end, 0).to(tl.int64) * _PAGE + at % _PAGE
        offset, written = slot[:, None] * (SHARED * SIZE) + index, (at < end)[:, None]
        block_keys = tl.load(keys + offset, written & (index < SIZE), 0.0).to(queries.dtype)
        block_values = tl.load(values + offset, written & (index < SIZE), 0.0).to(queries.dtype)
        distance = position[:, None] - at[None, :]
        scores = tl.dot(queries, tl.trans(block_keys)) * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        weight = weight * kept + tl.sum(weights, 1)
        total = tl.dot(weights.to(queries.dtype), block_values, total * kept[:, None])
        peak = higher
    return peak, weight, total


@triton.jit(do_not_specialize=["window", "segments"])
def _merge_segments(
    sums, statistics, positions, out, window, segments, SIZE: tl.constexpr, PADDED: tl.constexpr
):
    place = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    position, index = tl.load(positions + tl.program_id(0)), tl.arange(0, PADDED)
    peak = tl.full((1,), _NO_PEAK, tl.float32)
    weight, total = tl.zeros((1,), tl.float32), tl.zeros((PADDED,), tl.float32)
    first = tl.maximum(position - window + 1, 0) // _SEGMENT
    for segment in tl.range(first, position // _SEGMENT + 1, loop_unroll_factor=4):
        part = place * segments + segment
        its_peak, its_weight = tl.load(statistics + 2 * part), tl.load(statistics + 2 * part + 1)
        its_total = tl.load(sums + part * PADDED + index, index < SIZE, 0.0)
        peak, weight, total = _merged(peak, weight, total, its_peak, its_weight, its_total)
    tl.store(out + place * SIZE + index, _mean(total, weight), index < SIZE)


@triton.jit
def _merged(peak, weight, total, its_peak, its_weight, its_total):
    higher = tl.maximum(peak, its_peak)
    kept, added = tl.exp2(peak - higher), tl.exp2(its_peak - higher)
    return higher, weight * kept + its_weight * added, total * kept + its_total * added


@triton.jit
def _mean(total, weight):
    """A real query's weight is at least its peak's, which is 1. Padding's may be 0."""
    return total * tl.div_rn(1.0, tl.maximum(weight, 1.0))
