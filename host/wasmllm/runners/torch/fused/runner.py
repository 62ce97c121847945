"""The runner for the fused network: small steps are replayed from CUDA graphs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product

import torch

from wasmllm.runners.protocol import PAGE_SIZE, Step
from wasmllm.runners.torch.decoder import Decoder
from wasmllm.runners.torch.fused.batch import SEGMENT, Batch, Shape, lay_out
from wasmllm.runners.torch.fused.low_rank import FusedAdapters
from wasmllm.runners.torch.fused.multiply import ROWS_FOR_EVERY_TILE
from wasmllm.runners.torch.fused.network import KV, Network
from wasmllm.runners.torch.paged import PagedRunner
from wasmllm.runners.torch.sampling import pinned

GRAPHED_TOKENS = 256
"""A larger step takes the device longer than launching its kernels takes Python."""

_FIRST_PAGES = 1024
"""Graphs are recorded again whenever KV grows, so it does not begin small."""

_TRIAL_TOKENS = SEGMENT + 8
_TRIAL_ERROR = 0.2
"""Well above what 16 bits lose in a deep model, and well below what other arithmetic gives."""


@dataclass(frozen=True, slots=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    numbers: torch.Tensor


class FusedRunner(PagedRunner):
    def __init__(self, decoder: Decoder, kv_dtype: torch.dtype | None, shared_memory: int) -> None:
        super().__init__(decoder, kv_dtype)
        self._device = decoder.device
        self._network = Network(decoder.module, shared_memory)
        self.adapters = self._adapters = FusedAdapters(decoder, self._network.adaptable)
        heads = self._network.heads
        self._slot = torch.empty(
            (0, heads.shared, heads.size), dtype=kv_dtype or decoder.dtype, device=self._device
        )
        self._graphed_logits = self._new_logits(GRAPHED_TOKENS)
        self._recordings: dict[Shape, _Recording] = {}
        self._recorded_capacity = 0

    @torch.inference_mode()
    def try_out(self) -> None:
        """Compile the kernels, and learn whether this device keeps the bits at any batch.

        Raises if the logits, launched or replayed, are not those of transformers.
        """
        tokens = [(7 * n + 11) % self.vocabulary_size for n in range(_TRIAL_TOKENS)]
        pages = range(len(tokens) // PAGE_SIZE + 1)
        size = (len(pages) * PAGE_SIZE, *self._slot.shape[1:])
        kv = [(self._slot.new_empty(size), self._slot.new_empty(size)) for _ in self._layers]

        def trial(rows: int, end: int, rank: int) -> tuple[list[Step], Shape, KV]:
            steps = [Step(0, tokens[end - rows : end], end - rows, pages, rows)]
            return steps, Shape.of(steps, self._network.run_length, rank), kv

        whole = self._launch(*trial(len(tokens), len(tokens), 0))
        # A rank brings in the kernels that a neighbour with an adapter would.
        same = [
            self._launch(*trial(rows, end, rank)).equal(whole[end - rows : end])
            for rows, end, rank in product(ROWS_FOR_EVERY_TILE, (SEGMENT, len(tokens)), (0, 1))
        ]
        replayed = self._replay(*trial(3, len(tokens), 0))
        self.batch_invariant = all(same) and replayed.equal(whole[-3:])
        expected = self._decoder.run([Step(0, tokens, 0, (), len(tokens))], None)[0][0].float()
        for actual, wanted in ((whole, expected), (replayed, expected[-3:])):
            if not (error := float((actual - wanted).norm() / wanted.norm())) <= _TRIAL_ERROR:
                raise ArithmeticError(f"their logits differ from transformers' by {error:.0%}")
        self._recordings.clear()

    def _logits(self, steps: Sequence[Step]) -> torch.Tensor:
        # A wrong index on the device would end every request, and the process's use of CUDA.
        tokens = [*chain.from_iterable(step.tokens for step in steps)]
        if min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            raise IndexError("a token is outside the vocabulary")
        last_page = max(max(step.pages) for step in steps)
        capacity = self._capacity(max(last_page, min(_FIRST_PAGES, self._reserved_pages) - 1))
        if capacity != self._recorded_capacity:
            self._recordings.clear()
            self._recorded_capacity = capacity
        ranks = [self._adapters.loaded[step.adapter].rank for step in steps if step.adapter]
        shape = Shape.of(steps, self._network.run_length, max(ranks, default=0))
        graphed = self._device.type == "cuda" and shape.tokens <= GRAPHED_TOKENS
        # Triton launches on the current device, which a draft model's load may have changed.
        with torch.cuda.device_of(self._slot):  # type: ignore[no-untyped-call]
            return (self._replay if graphed else self._launch)(steps, shape, self._kv(capacity))

    def _replay(self, steps: Sequence[Step], exact: Shape, kv: KV) -> torch.Tensor:
        if (shape := exact.rounded()) not in self._recordings:
            self._recordings[shape] = self._record(shape, kv)
        recording, numbers = self._recordings[shape], self._lay_out(steps, shape)
        recording.numbers[: len(numbers)].copy_(pinned(numbers, self._device), non_blocking=True)
        recording.graph.replay()
        return self._graphed_logits[: exact.wanted]

    def _launch(self, steps: Sequence[Step], shape: Shape, kv: KV) -> torch.Tensor:
        numbers = self._lay_out(steps, shape).to(self._device)
        logits = self._new_logits(shape.wanted)
        self._network.run(Batch.over(numbers, shape), kv, logits)
        return logits

    def _lay_out(self, steps: Sequence[Step], shape: Shape) -> torch.Tensor:
        loaded = self._adapters.loaded
        tables = [loaded[step.adapter].table.data_ptr() if step.adapter else 0 for step in steps]
        return lay_out(steps, tables, shape, self._network.run_length)

    def _record(self, shape: Shape, kv: KV) -> _Recording:
        numbers = torch.empty(shape.most_numbers, dtype=torch.int32, device=self._device)
        # One graph runs at a time and leaves nothing in its pool, so they all share one.
        pool = next((other.graph.pool() for other in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which first waits for the device and empties its caches.
        with torch.cuda.stream(self._recording_stream):
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                self._network.run(Batch.over(numbers, shape), kv, self._graphed_logits)
            finally:
                graph.capture_end()
        return _Recording(graph, numbers)

    @functools.cached_property
    def _recording_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def _kv(self, capacity: int) -> KV:
        return [
            (keys.holding(capacity, self._slot), values.holding(capacity, self._slot))
            for keys, values in self._layers
        ]

    def _new_logits(self, rows: int) -> torch.Tensor:
        return torch.empty((rows, self.vocabulary_size), dtype=torch.float32, device=self._device)
