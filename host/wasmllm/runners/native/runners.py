"""The two runners. Each cuts its work into passes that fit the executable's buffers."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels.interface import PAGE, RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.runners import sampling
from wasmllm.runners.native.adapters import NativeAdapters
from wasmllm.runners.native.checkpoint import MAX_SIZE
from wasmllm.runners.native.executable import SCALE_BYTES, Batch, Executable, cache_shape
from wasmllm.runners.native.packed import PackedWeights
from wasmllm.runners.native.plan import Plan
from wasmllm.runners.protocol import EncoderInput, Runner, Step
from wasmllm.store.directory import ModelDirectory

PASS_ROWS = 512
"""Tokens in one call of the kernels. More would be no faster, and would take more memory."""
AHEAD_TOKENS, AHEAD_BYTES = 1024, 32 << 20
"""The most KV whose memory is taken before it is needed. In a virtual machine, the first write to
a token's KV can take a tenth as long as computing it."""


class NativeGenerator(Runner):
    pages_hold_all_state = True
    batch_invariant = True
    free_memory = None
    pick = staticmethod(sampling.pick)

    def __init__(
        self,
        directory: ModelDirectory,
        plan: Plan,
        weights: PackedWeights,
        kernels: Kernels,
        cache_bits: int,
    ) -> None:
        self.adapters = self._adapters = NativeAdapters(directory, plan, weights)
        *heads, size = cache_shape(plan, cache_bits, pages=1)
        # A 16-bit cache's scales come on top, so that `kv_cache_mib` holds as many tokens as
        # float16 would: configs are sized by that.
        self.page_bytes = math.prod(heads) * (size - SCALE_BYTES if cache_bits == 16 else size)
        self.vocabulary_size = plan.result.size
        self._build = partial(Executable, plan, weights, kernels, cache_bits=cache_bits)

    def reserve(self, pages: int) -> None:
        self._executable = self._build(rows=PASS_ROWS, pages=pages)
        self._touched = 0

    def touch_ahead(self, untouched: int) -> bool:
        cache, page = self._executable.cache, max(self._touched, untouched)
        ahead = min(AHEAD_TOKENS // PAGE, AHEAD_BYTES // self.page_bytes)
        if page >= min(untouched + ahead, cache.shape[3]):
            return False
        cache[:, :, :, page] = 0
        self._touched = page + 1
        return True

    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        if any(not 0 <= step.logits <= len(step.tokens) for step in steps):
            raise ValueError("a step wants more logits than it has tokens")
        return self._executable.run(self._passes(steps), sum(step.logits for step in steps))

    def copy_page(self, source: int, target: int) -> None:
        # As single items in one dimension, which numpy copies without a buffer in between.
        *_, pages, page_bytes = self._executable.cache.shape
        parts = self._executable.cache.view(f"V{page_bytes}").reshape(-1, pages)
        parts[:, target] = parts[:, source]

    def _passes(self, steps: Sequence[Step]) -> Iterator[Batch]:
        batch = Batch()
        for step in steps:
            done, unwanted = 0, len(step.tokens) - step.logits
            adapter = self._adapters.address(step.adapter)
            while done < len(step.tokens):
                if len(batch.tokens) == PASS_ROWS:
                    yield batch
                    batch = Batch()
                tokens = step.tokens[done : done + PASS_ROWS - len(batch.tokens)]
                wanted = range(max(unwanted - done, 0), len(tokens))
                batch.add(tokens, step.start + done, step.pages, wanted, adapter)
                done += len(tokens)
        yield batch


class NativeEncoder:
    """Texts lie end to end, with no padding."""

    def __init__(
        self,
        directory: ModelDirectory,
        plan: Plan,
        weights: PackedWeights,
        kernels: Kernels,
        padding_token: int | None,
    ) -> None:
        """A decoder that classifies reads the last token that is not `padding_token`."""
        self.adapters = NativeAdapters(directory, plan, weights)
        self._plan = plan
        self._longest = plan.table_rows.get(RowKey.POSITION, MAX_SIZE)
        self._has_types = plan.table_rows.get(RowKey.TOKEN_TYPE, 0) > 1
        self._trailing = padding_token if plan.attentions[0].causal else None
        self._build = partial(Executable, plan, weights, kernels, cache_bits=16)
        self._make_room(PASS_ROWS)

    def forward(self, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
        for text in inputs:
            length = len(text.tokens)
            if not 0 < length <= self._longest or len(text.token_types) != length:
                raise ValueError(f"a text needs 1 to {self._longest} tokens, each with a type")
            if length > self._rows:
                self._make_room(1 << (length - 1).bit_length())
        lengths = [len(self._plan.wanted(len(text.tokens))) for text in inputs]
        rows = self._executable.run(self._passes(inputs), sum(lengths))
        if self._plan.result.only_wanted:
            return list(rows)
        ends = np.cumsum(lengths, dtype=int).tolist()
        return [rows[end - length : end] for end, length in zip(ends, lengths, strict=True)]

    def _make_room(self, rows: int) -> None:
        """A pass has PASS_ROWS texts at most, each with pages of its own, or one longer text."""
        self._executable = self._build(rows=rows, pages=max(PASS_ROWS, rows // PAGE))
        self._rows = rows

    def _passes(self, inputs: Sequence[EncoderInput]) -> Iterator[Batch]:
        batch = Batch()
        for text in inputs:
            length = len(text.tokens)
            while length > 1 and text.tokens[length - 1] == self._trailing:
                length -= 1
            if batch.tokens and len(batch.tokens) + length > PASS_ROWS:
                yield batch
                batch = Batch()
            pages = range(len(batch.pages), len(batch.pages) + length)
            adapter = self.adapters.address(text.adapter)
            batch.add(text.tokens[:length], 0, pages, self._plan.wanted(length), adapter)
            if self._has_types:
                batch.token_types.extend(text.token_types)
        yield batch
