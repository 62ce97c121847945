"""Models with state outside attention (Mamba, RWKV, hybrids): each sequence keeps its own cache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import cache_utils

from wasmllm.runners import sampling
from wasmllm.runners.protocol import PAGE_SIZE, Runner, Step
from wasmllm.runners.torch.decoder import Decoder, wanted_rows

MIN_PAGE_BYTES = 1024
"""Pure recurrence needs no pages, but the engine still counts a sequence's length in them."""

_TRIAL_TOKENS = (11, 5, 23, 7, 13, 3, 19, 17, 2)


class _Method(Enum):
    """How a model can go on from its state, fastest first. Architectures differ, and do not say."""

    BATCHED = "in chunks, with single tokens of many sequences in one pass"
    CHUNKS = "in chunks"
    BATCHED_TOKENS = "a token at a time, with many sequences in one pass"
    TOKENS = "a token at a time"
    RECOMPUTE = "only from the start"


@dataclass(slots=True)
class _State:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class RecurrentRunner(Runner):
    pages_hold_all_state = False
    batch_invariant = False
    pick = staticmethod(sampling.pick)

    def __init__(self, decoder: Decoder) -> None:
        kv_bytes = PAGE_SIZE * decoder.values_per_token * decoder.dtype.itemsize
        self.page_bytes = max(kv_bytes, MIN_PAGE_BYTES)
        self.vocabulary_size, self.free_memory = decoder.vocabulary_size, decoder.free_memory
        self.adapters = decoder.adapters
        self._decoder = decoder
        self._states: dict[int, _State] = {}
        self._method = _Method.RECOMPUTE
        expected = self._trial()
        for self._method in _Method:
            if self._agrees(expected):
                break
        self._states.clear()

    def reserve(self, pages: int) -> None:
        """State is kept for each sequence, not in pages."""

    def copy_page(self, source: int, target: int) -> None:
        raise TypeError("a recurrent model's sequences share no pages")

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    @torch.inference_mode()
    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        results = {}
        decoding = [step for step in steps if step.start and len(step.tokens) == 1]
        if len(decoding) > 1 and self._method in (_Method.BATCHED, _Method.BATCHED_TOKENS):
            logits = self._together(decoding)
            results = {step.sequence: rows for step, rows in zip(decoding, logits, strict=True)}
        results |= {s.sequence: self._alone(s) for s in steps if s.sequence not in results}
        return torch.cat([wanted_rows(results[s.sequence], s) for s in steps]).cpu().numpy()

    def _alone(self, step: Step) -> torch.Tensor:
        if step.start == 0:
            self._states[step.sequence] = _State()
        state = self._states[step.sequence]
        state.tokens += step.tokens
        if self._method is _Method.RECOMPUTE:
            return self._decoder.run([replace(step, tokens=state.tokens, start=0)], None)[0][0]
        parts = [step]
        if step.start and self._method in (_Method.TOKENS, _Method.BATCHED_TOKENS):
            numbered = enumerate(step.tokens, step.start)
            parts = [replace(step, tokens=[id], start=start, logits=1) for start, id in numbered]
        rows = []
        for part in parts:
            logits, state.cache = self._decoder.run([part], state.cache)
            rows.append(logits[0])
        return torch.cat(rows)

    def _together(self, steps: list[Step]) -> torch.Tensor:
        states = [self._states[step.sequence] for step in steps]
        longest = max(states, key=lambda state: len(state.tokens))
        joined = _join([state.cache for state in states], states.index(longest))
        logits, joined = self._decoder.run(steps, joined)
        for row, (step, state) in enumerate(zip(steps, states, strict=True)):
            state.tokens += step.tokens
            state.cache = _take(joined, state.cache, row)
        return logits

    def _trial(self) -> NDArray[np.float32]:
        """Two sequences of different lengths take turns: a start, a chunk and single tokens."""
        tokens = {0: _TRIAL_TOKENS, 1: _TRIAL_TOKENS[::-1]}
        cuts = {0: (0, 4, 7, 8, 9), 1: (0, 2, 4, 5, 6)}
        return np.concatenate(
            [
                self.forward(
                    [
                        Step(key, tokens[key][at[turn] : at[turn + 1]], at[turn], (), 1)
                        for key, at in cuts.items()
                    ]
                )
                for turn in range(4)
            ]
        )

    def _agrees(self, expected: NDArray[np.float32]) -> bool:
        try:
            error = np.abs(self._trial() - expected).mean()
        except Exception:  # The architecture's code does not allow this method.
            return False
        return bool(error <= max(1e-4, 4 * torch.finfo(self._decoder.dtype).eps) * expected.std())


def _join(items: list[Any], longest: int, name: str = "") -> Any:
    """Caches as one batch: states stacked, KV padded on the left, counters from the longest."""
    lead = items[longest]
    if isinstance(lead, torch.Tensor):
        if lead.ndim < 2:
            return lead.clone()
        if name in ("keys", "values"):
            gaps = [(0, 0, lead.shape[-2] - item.shape[-2], 0) for item in items]
            items = list(map(torch.nn.functional.pad, items, gaps))
        return torch.cat(items)
    if isinstance(lead, dict):
        return {key: _join([item[key] for item in items], longest, key) for key in lead}
    if isinstance(lead, list):
        return [_join(list(column), longest) for column in zip(*items, strict=True)]
    if _is_cache_part(lead):
        return _with_attributes(lead, _join(list(map(vars, items)), longest))
    return lead


def _take(joined: Any, before: Any, row: int, name: str = "") -> Any:
    """One sequence's cache out of a batch that has gone on by one token since `before`."""
    if isinstance(joined, torch.Tensor):
        if joined.ndim < 2:
            return before + 1
        own = joined[row : row + 1]
        return (own[..., -before.shape[-2] - 1 :, :] if name in ("keys", "values") else own).clone()
    if isinstance(joined, dict):
        return {key: _take(joined[key], before[key], row, key) for key in joined}
    if isinstance(joined, list):
        return [_take(*pair, row) for pair in zip(joined, before, strict=True)]
    if _is_cache_part(joined):
        return _with_attributes(joined, _take(vars(joined), vars(before), row))
    return joined


def _is_cache_part(value: object) -> bool:
    if getattr(value, "is_sliding", None) is True:
        raise TypeError("a sliding window would only fail to join once it is full")
    return bool(type(value).__module__ == cache_utils.__name__)


def _with_attributes(original: Any, attributes: dict[str, Any]) -> Any:
    changed = copy.copy(original)
    vars(changed).update(attributes)
    return changed
