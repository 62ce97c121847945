"""Batches over paged KV, for any transformers model whose only memory is attention.

The pages pose as an ordinary cache: each layer stores the new keys and values in their slots and
gathers every sequence into one left-padded batch. That needs no help from the architecture's
attention code, so ALiBi, sliding windows and encoder-decoders all work unchanged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import cache_utils

from wasmllm.runners import sampling
from wasmllm.runners.protocol import PAGE_SIZE, Adapters, Pick, Picked, Runner, Step
from wasmllm.runners.torch import sampling as device_sampling
from wasmllm.runners.torch.decoder import Decoder, end_of, wanted_rows

FREE_PADDING_TOKENS = 32
FREE_PADDING_SLOTS = 2048
"""So much padding costs less than another pass over the weights."""


@dataclass(frozen=True, slots=True)
class _Plan:
    """Where one batch's KV goes and comes from; the same for every layer."""

    new: torch.Tensor
    """Which of the flattened [steps, tokens] are not padding."""
    written: torch.Tensor
    read: torch.Tensor
    """[steps, width] slots. Padding repeats the sequence's first, so it holds nothing foreign."""
    capacity: int


class _Slots:
    """One layer's keys, or its values: [slots, heads, head size], grown on demand."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._data: torch.Tensor | None = None

    def exchange(self, states: torch.Tensor, plan: _Plan) -> torch.Tensor:
        """Store [steps, heads, tokens, size], and return [steps, heads, width, size]."""
        rows = states.transpose(1, 2).flatten(0, 1)[plan.new].to(self._dtype)
        data = self.holding(plan.capacity, rows)
        data[plan.written] = rows
        gathered = data.index_select(0, plan.read.flatten())
        return gathered.view(*plan.read.shape, *data.shape[1:]).transpose(1, 2).to(states.dtype)

    def copy(self, source: slice, target: slice, capacity: int) -> None:
        if self._data is not None:
            data = self.holding(capacity, self._data)
            data[target] = data[source]

    def holding(self, capacity: int, like: torch.Tensor) -> torch.Tensor:
        if self._data is None or len(self._data) < capacity:
            grown = like.new_empty((capacity, *like.shape[1:]))
            if self._data is not None:
                grown[: len(self._data)] = self._data
            self._data = grown
        return self._data


class _PagedLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    def __init__(self, keys: _Slots, values: _Slots, plan: _Plan, past: int) -> None:
        super().__init__()
        self._slots = keys, values
        self._plan = plan
        self._length = past

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._length += keys.shape[-2]
        key_slots, value_slots = self._slots
        return key_slots.exchange(keys, self._plan), value_slots.exchange(values, self._plan)

    def get_seq_length(self) -> int:
        return self._length


class PagedRunner(Runner):
    pages_hold_all_state = True
    batch_invariant = False

    def __init__(self, decoder: Decoder, kv_dtype: torch.dtype | None) -> None:
        kv_dtype = kv_dtype or decoder.dtype
        self.page_bytes = PAGE_SIZE * decoder.values_per_token * kv_dtype.itemsize
        self.vocabulary_size, self.free_memory = decoder.vocabulary_size, decoder.free_memory
        self.adapters: Adapters = decoder.adapters
        self._decoder = decoder
        self._layers = [(_Slots(kv_dtype), _Slots(kv_dtype)) for _ in range(decoder.layers)]
        self._reserved_pages = 0
        self._held_pages = 0

    def reserve(self, pages: int) -> None:
        self._reserved_pages = pages

    @torch.inference_mode()
    def forward(self, steps: Sequence[Step]) -> ArrayLike:
        logits = self._logits(steps)
        return device_sampling.DeviceLogits(logits) if logits.is_cuda else logits.cpu().numpy()

    def pick(self, logits: Any, picks: Sequence[Pick], /) -> list[Picked | Exception]:
        if isinstance(logits, device_sampling.DeviceLogits):
            return device_sampling.pick(logits.rows, picks)
        return sampling.pick(logits, picks)

    def _logits(self, steps: Sequence[Step]) -> torch.Tensor:
        results: dict[int, torch.Tensor] = {}
        for group in self._groups(steps):
            batch = [steps[index] for index in group]
            logits, _ = self._decoder.run(batch, self._cache(batch))
            results |= dict(zip(group, map(wanted_rows, logits, batch), strict=True))
        return torch.cat([results[index] for index in range(len(steps))])

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        capacity = self._capacity(max(source, target))
        spans = [slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE) for page in (source, target)]
        for layer in self._layers:
            for slots in layer:
                slots.copy(spans[0], spans[1], capacity)

    def _groups(self, steps: Sequence[Step]) -> Iterator[list[int]]:
        """The indexes of steps that are alike enough to share a pass."""
        order = sorted(range(len(steps)), key=lambda i: (-len(steps[i].tokens), -steps[i].start))
        group: list[int] = []
        tokens = slots = width = 0
        for index in order:
            step, first = steps[index], steps[group[0] if group else index]
            tokens, slots = tokens + len(step.tokens), slots + end_of(step)
            width, rows = max(width, end_of(step)), len(group) + 1
            if not (
                (self._decoder.tolerates_padding or end_of(first) == end_of(step))
                and rows * len(first.tokens) <= 1.25 * tokens + FREE_PADDING_TOKENS
                and rows * width <= 2 * slots + FREE_PADDING_SLOTS
            ):
                yield group
                group, tokens, slots, width = [], len(step.tokens), end_of(step), end_of(step)
            group.append(index)
        yield group

    def _cache(self, batch: list[Step]) -> Any:
        width = max(map(end_of, batch))
        columns = max(len(step.tokens) for step in batch)
        read = np.empty((len(batch), width), np.int64)
        for row, step in zip(read, batch, strict=True):
            positions = np.arange(end_of(step) - width, end_of(step)).clip(min=0)
            pages = np.asarray(step.pages)[positions // PAGE_SIZE]
            row[:] = pages * PAGE_SIZE + positions % PAGE_SIZE
        new = np.arange(columns, 0, -1) <= np.array([[len(step.tokens)] for step in batch])
        device = self._decoder.device
        plan = _Plan(
            new=torch.tensor(np.flatnonzero(new), device=device),
            written=torch.tensor(read[:, -columns:][new], device=device),
            read=torch.tensor(read, device=device),
            capacity=self._capacity(int(read.max()) // PAGE_SIZE),
        )
        cache = cache_utils.DynamicCache()
        cache.layers = [_PagedLayer(*layer, plan, width - columns) for layer in self._layers]
        return cache

    def _capacity(self, page: int) -> int:
        """Slots enough for `page`. Doubling keeps the cost of growth in line with the use."""
        if page >= self._held_pages:
            self._held_pages = max(page + 1, min(2 * self._held_pages, self._reserved_pages))
        return self._held_pages * PAGE_SIZE
