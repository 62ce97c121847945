# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Kernels that work on one token at a time: norms, and rotating and storing its heads."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True, slots=True)
class Norm:
    weights: torch.Tensor
    epsilon: float

    def apply(self, inputs: torch.Tensor, out: torch.Tensor) -> None:
        width = len(self.weights)
        padded = 1 << (width - 1).bit_length()
        _normalise[(len(inputs),)](
            inputs, self.weights, out, self.epsilon, width, padded, num_warps=8
        )


@dataclass(frozen=True, slots=True)
class Heads:
    shared: int
    """How many heads of keys there are, and of values."""
    group: int
    """How many heads of queries read each."""
    size: int

    @property
    def queries(self) -> int:
        return self.shared * self.group

    @property
    def padded_size(self) -> int:
        return 1 << (self.size - 1).bit_length()


def rotate_and_store(
    projected: torch.Tensor,
    rotation: torch.Tensor,
    slots: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    heads: Heads,
    norms: tuple[Norm, Norm] | None,
) -> None:
    """Of [tokens, queries + keys + values], the queries stay in place and the rest go to `slots`.

    `rotation` is [tokens, cosines + sines]. A negative slot marks padding.
    """
    scales = (norms[0].weights, norms[1].weights, norms[0].epsilon) if norms else (None, None, 0.0)
    _rotate_and_store[(len(projected), heads.queries + 2 * heads.shared)](
        projected,
        rotation,
        slots,
        *kv,
        *scales,
        heads.queries,
        heads.shared,
        heads.size,
        heads.padded_size,
        num_warps=1,
    )


@triton.jit
def _normalise(inputs, weights, out, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row, scales = tl.load(inputs + at, real, 0.0), tl.load(weights + column, real, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    tl.store(out + at, row * scales.to(tl.float32), real)


@triton.jit
def _rotate_and_store(
    projected,
    rotation,
    slots,
    keys,
    values,
    query_scales,
    key_scales,
    epsilon,
    QUERIES: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    HALF: tl.constexpr = SIZE // 2
    index = tl.arange(0, PADDED // 2)
    real = index < HALF
    source = projected + (token * (QUERIES + 2 * SHARED) + head) * SIZE + index
    slot = tl.load(slots + token).to(tl.int64)
    low = tl.load(source, real, 0.0).to(tl.float32)
    high = tl.load(source + HALF, real, 0.0).to(tl.float32)
    cosine = tl.load(rotation + token * SIZE + index, real)
    sine = tl.load(rotation + token * SIZE + HALF + index, real)
    if head < QUERIES + SHARED:
        if query_scales is not None:
            scales = query_scales if head < QUERIES else key_scales
            shrink = tl.rsqrt(tl.sum(low * low + high * high) / SIZE + epsilon)
            low *= shrink * tl.load(scales + index, real).to(tl.float32)
            high *= shrink * tl.load(scales + HALF + index, real).to(tl.float32)
        low, high = low * cosine - high * sine, high * cosine + low * sine
    if head < QUERIES:
        tl.store(source, low, real)
        tl.store(source + HALF, high, real)
    elif slot >= 0:
        cache = keys if head < QUERIES + SHARED else values
        target = cache + (slot * SHARED + (head - QUERIES) % SHARED) * SIZE + index
        tl.store(target, low, real)
        tl.store(target + HALF, high, real)
