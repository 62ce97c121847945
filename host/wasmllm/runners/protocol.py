"""What the engine asks of a model's arithmetic. There is a native and a transformers runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
"""Tokens in a page of KV. Position `p` is slot `p % PAGE_SIZE` of `pages[p // PAGE_SIZE]`."""


class Attachment(Protocol):
    """Input beside the tokens, such as images or an encoder-decoder's source text.

    It lives as long as its request, so a runner may keep what it derives from it there.
    """

    @property
    def digest(self) -> bytes:
        """Equal tokens have equal KV only when their attachments have equal digests."""


@dataclass(frozen=True, slots=True)
class Step:
    """One sequence's share of a forward pass."""

    sequence: int
    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`. Earlier KV is in `pages`; what lies after it is stale."""
    pages: Sequence[int]
    """Enough pages for `start + len(tokens)` positions. Those written to are not shared."""
    logits: int
    """For how many of the last tokens logits are wanted."""
    attachment: Attachment | None = None


class Runner(Protocol):
    """A generator's forward pass and its KV storage. Called from one thread."""

    @property
    def page_bytes(self) -> int: ...

    @property
    def pages_hold_all_state(self) -> bool:
        """False for recurrent models: steps then come in order from 0, and share no pages."""

    @property
    def batch_invariant(self) -> bool:
        """Whether logits have the same bits whatever the batch, chunking and thread count."""

    def reserve(self, pages: int) -> None:
        """Called once. Memory is taken only as pages are first written; low ids are used first."""

    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        """Store the steps' KV and return their wanted logits, in order: [rows, vocabulary].

        The caller may write to the result, which is valid until the next call.
        """

    def copy_page(self, source: int, target: int) -> None: ...

    def release(self, sequence: int) -> None:
        """Drop whatever is kept for a sequence outside its pages."""


@dataclass(frozen=True, slots=True)
class EncoderInput:
    tokens: Sequence[int]
    token_types: Sequence[int]


class EncoderRunner(Protocol):
    """An encoder's forward pass. No input's result depends on the others in its batch."""

    def forward(self, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
        """For each input, [tokens, hidden] last hidden states, or a classifier's [labels] logits.

        The results are valid until the next call.
        """
