"""The two runners. Each cuts its work into passes that fit the program's buffers."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels.interface import RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.runners.native.graph import Graph
from wasmllm.runners.native.packed import PackedWeights
from wasmllm.runners.native.program import Batch, Program, cache_shape
from wasmllm.runners.protocol import EncoderInput, Step

PASS_ROWS = 512
"""Tokens in one call of the kernels. More would be no faster, and would take more memory."""

KEPT_RESULT_BYTES = 32 << 20
"""Results up to this size reuse one buffer, which saves a page fault for every 1,024 logits."""


class _Results:
    def __init__(self, width: int) -> None:
        self._kept = np.empty((KEPT_RESULT_BYTES // (4 * width), width), np.float32)

    def take(self, rows: int) -> NDArray[np.float32]:
        if rows <= len(self._kept):
            return self._kept[:rows]
        return np.empty((rows, self._kept.shape[1]), np.float32)


class NativeGenerator:
    pages_hold_all_state = True
    batch_invariant = True
    _program: Program

    def __init__(
        self, graph: Graph, weights: PackedWeights, kernels: Kernels, cache_bits: int
    ) -> None:
        self.page_bytes = math.prod(cache_shape(graph, cache_bits, pages=1))
        self._parts = graph, weights, kernels
        self._cache_bits = cache_bits
        self._results = _Results(graph.output.size)

    def reserve(self, pages: int) -> None:
        self._program = Program(
            *self._parts, rows=PASS_ROWS, pages=pages, cache_bits=self._cache_bits
        )

    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        if any(not 0 <= step.logits <= len(step.tokens) for step in steps):
            raise ValueError("a step wants more logits than it has tokens")
        logits = self._results.take(sum(step.logits for step in steps))
        done = 0
        for batch in self._passes(steps):
            self._program.run(batch, logits[done:])
            done += batch.wanted
        return logits

    def copy_page(self, source: int, target: int) -> None:
        # As single items in one dimension, which numpy copies without a buffer in between.
        *_, pages, page_bytes = self._program.cache.shape
        parts = self._program.cache.view(f"V{page_bytes}").reshape(-1, pages)
        parts[:, target] = parts[:, source]

    def release(self, sequence: int) -> None:
        """Nothing is kept outside the pages."""

    @staticmethod
    def _passes(steps: Sequence[Step]) -> Iterator[Batch]:
        batch = Batch()
        for step in steps:
            done, unwanted = 0, len(step.tokens) - step.logits
            while done < len(step.tokens):
                if len(batch.tokens) == PASS_ROWS:
                    yield batch
                    batch = Batch()
                tokens = step.tokens[done : done + PASS_ROWS - len(batch.tokens)]
                wanted = range(max(unwanted - done, 0), len(tokens))
                batch.add(tokens, step.start + done, step.pages, wanted)
                done += len(tokens)
        yield batch


class NativeEncoder:
    """Texts lie end to end, with no padding."""

    def __init__(self, graph: Graph, weights: PackedWeights, kernels: Kernels) -> None:
        self._classifies = graph.selects
        self._longest = graph.table_rows[RowKey.POSITION]
        self._rows = max(PASS_ROWS, self._longest)
        self._program = Program(
            graph, weights, kernels, rows=self._rows, pages=self._rows, cache_bits=16
        )
        self._results = _Results(graph.output.size)

    def forward(self, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
        lengths = [1 if self._classifies else len(text.tokens) for text in inputs]
        rows = self._results.take(sum(lengths))
        done = 0
        for batch in self._passes(inputs):
            self._program.run(batch, rows[done:])
            done += batch.wanted
        if self._classifies:
            return list(rows)
        ends = np.cumsum(lengths, dtype=int).tolist()
        return [rows[end - length : end] for end, length in zip(ends, lengths, strict=True)]

    def _passes(self, inputs: Sequence[EncoderInput]) -> Iterator[Batch]:
        batch = Batch()
        for text in inputs:
            length = len(text.tokens)
            if not 0 < length <= self._longest or len(text.token_types) != length:
                raise ValueError(f"a text needs 1 to {self._longest} tokens, each with a type")
            if len(batch.tokens) + length > self._rows:
                yield batch
                batch = Batch()
            pages = range(len(batch.pages), self._rows)
            batch.add(text.tokens, 0, pages, range(1 if self._classifies else length))
            batch.token_types.extend(text.token_types)
        yield batch
