"""A batch as the kernels read it: its tokens end to end, and its tables in one array."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from wasmllm.runners.protocol import PAGE_SIZE, Step

SEGMENT = 256
"""Attention sums over so many positions at a time, and then merges those sums in order."""

RUN_FIELDS = 8
"""A run is consecutive tokens of one sequence, which attend together: its first row, its length,
its first position, where its sequence's pages begin, its first row of logits, how many it has,
and in two halves the address of its adapter's table, or 0."""

RANK_BLOCK = 16

_TOKEN_TABLES = 4


@dataclass(frozen=True, slots=True)
class Shape:
    """All that a pass's launches depend on. Passes of one shape can share a CUDA graph."""

    tokens: int
    runs: int
    wanted: int
    segments: int
    """Enough for the longest sequence."""
    rank_blocks: int
    """Enough for the highest rank of its adapters. 0 without any."""

    @staticmethod
    def of(steps: Sequence[Step], run_length: int, rank: int) -> "Shape":
        return Shape(
            sum(len(step.tokens) for step in steps),
            sum(-(-len(step.tokens) // run_length) for step in steps),
            sum(step.logits for step in steps),
            -(-max(step.start + len(step.tokens) for step in steps) // SEGMENT),
            -(-rank // RANK_BLOCK),
        )

    def rounded(self) -> "Shape":
        """One of a few shapes, which has room for this one."""
        counts = self.tokens, self.segments, self.rank_blocks
        tokens, segments, blocks = (n and 1 << (n - 1).bit_length() for n in counts)
        return Shape(tokens, tokens, tokens, segments, blocks)

    @property
    def table_length(self) -> int:
        """Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes."""
        return -(-self.tokens // 4) * 4

    @property
    def most_numbers(self) -> int:
        pages = self.segments * SEGMENT // PAGE_SIZE
        return _TOKEN_TABLES * self.table_length + self.runs * (RUN_FIELDS + pages)


@dataclass(frozen=True, slots=True)
class Batch:
    shape: Shape
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    wanted: torch.Tensor
    runs: torch.Tensor
    pages: torch.Tensor

    @staticmethod
    def over(numbers: torch.Tensor, shape: Shape) -> "Batch":
        """Views of what `lay_out` gave."""
        end = _TOKEN_TABLES * shape.table_length
        tables = numbers[:end].view(_TOKEN_TABLES, -1)
        tokens, positions, slots, wanted = tables[:, : shape.tokens]
        runs, pages = numbers[end:].tensor_split([shape.runs * RUN_FIELDS])
        return Batch(shape, tokens, positions, slots, wanted[: shape.wanted], runs, pages)


def lay_out(
    steps: Sequence[Step], adapters: Sequence[int], shape: Shape, run_length: int
) -> torch.Tensor:
    """On the CPU. A row of padding has no slot, and a run of padding has no length."""
    tokens, positions, slots, wanted, runs, pages = (array("i") for _ in range(6))
    for step, adapter in zip(steps, adapters, strict=True):
        row, count, end = len(tokens), len(step.tokens), step.start + len(step.tokens)
        tokens.extend(step.tokens)
        for position in range(step.start, end):
            positions.append(position)
            slots.append(step.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
        for done in range(0, count, run_length):
            stop = min(done + run_length, count)
            its_wanted = range(row + max(done, count - step.logits), row + stop)
            runs.extend((row + done, stop - done, step.start + done, len(pages)))
            runs.extend((len(wanted), len(its_wanted)))
            runs.frombytes(array("q", [adapter]).tobytes())
            wanted.extend(its_wanted)
        pages.extend(step.pages[: -(-end // PAGE_SIZE)])
    numbers = array("i")
    for table, padding in ((tokens, 0), (positions, 0), (slots, -1), (wanted, 0)):
        numbers += table + array("i", [padding]) * (shape.table_length - len(table))
    numbers += runs + array("i", [0]) * (shape.runs * RUN_FIELDS - len(runs)) + pages
    return torch.frombuffer(numbers, dtype=torch.int32)
