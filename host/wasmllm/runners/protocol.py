"""What the engine asks of a model's arithmetic. There is a native and a transformers runner."""

import functools
import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wasmllm.inference import Options
from wasmllm.store.adapter import Adapter

PAGE_SIZE = 16
"""Tokens in a page of KV. Position `p` is slot `p % PAGE_SIZE` of `pages[p // PAGE_SIZE]`."""

Ids = NDArray[np.intp]


class Attachment(Protocol):
    """Input beside the tokens, such as images or an encoder-decoder's source text.

    It lives as long as its request, so a runner may keep what it derives from it there.
    """

    @property
    def digest(self) -> bytes:
        """Equal tokens have equal KV only when their attachments have equal digests."""


@dataclass(eq=False)
class SourceText:
    """What an encoder-decoder reads. Its runner keeps the encoded form in `encoded`."""

    tokens: tuple[int, ...]
    encoded: Any = None

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(array("I", self.tokens)).digest()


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
    adapter: str | None = None
    """The version of a loaded adapter, to add to the model's weights. It may differ in a batch."""


class Sampling(NamedTuple):
    """All that decides one token, beside the logits. A runner keeps no state for it."""

    options: Options
    bias: tuple[Ids, NDArray[np.float32]]
    history: Sequence[int]
    counts: Mapping[int, int]
    """How often each token has been generated."""
    draw: float | None
    """A random number in [0, 1), or None for the best token."""
    allowed: Sequence[bytes]
    """Masks with a bit for each token, lowest first. A token must be in all of them."""
    banned: Sequence[Ids]


class Pick(NamedTuple):
    """What is wanted of one row of logits. A tuple, for speed: one is made for every token."""

    row: int
    token: Sampling | int | None
    """One to choose, or to score."""
    alternatives: int | None
    """How many of the likeliest tokens to add. None asks for no log-probabilities at all."""


class Picked(NamedTuple):
    """The pick's token, if any, and then the alternatives, scored before masks and penalties."""

    tokens: Sequence[int]
    logprobs: Sequence[float] = ()


class Adapters(Protocol):
    """A runner's adapters, by version. Any thread may call it, also during a forward pass."""

    def size(self, adapter: Adapter) -> int:
        """The bytes that it would take. Raises `ModelError` if this runner cannot apply it."""

    def load(self, adapter: Adapter) -> None: ...

    def drop(self, version: str) -> None:
        """Give its memory back, if it was loaded. No forward pass may be using it."""


class Runner(Protocol):
    """A generator's forward pass, its KV storage and its choice of tokens. For one thread."""

    adapters: Adapters
    page_bytes: int
    vocabulary_size: int
    """The width of the logits, which may be more or less than the tokenizer has tokens."""
    free_memory: int | None
    """Bytes left on an accelerator. None if it shares the machine's memory, or does not tell."""
    pages_hold_all_state: bool
    """False for recurrent models: steps then come in order from 0, and share no pages."""
    batch_invariant: bool
    """Whether logits have the same bits whatever the batch, chunking and thread count."""

    def reserve(self, pages: int) -> None:
        """Called once. Memory is taken only as pages are first touched; low ids are used first."""

    def forward(self, steps: Sequence[Step]) -> ArrayLike:
        """Store the steps' KV and return their wanted logits, in order: [rows, vocabulary].

        They are valid until the next call, and may stay on a device: the engine only hands them
        to `pick`. Whoever must see them uses `np.array`.
        """

    def pick(self, logits: Any, picks: Sequence[Pick], /) -> list[Picked | Exception]:
        """Answer each pick, or give its fault. A row is picked from once, and may be spoilt.

        A call that raises has spoilt none, so its picks can be asked for again.
        """

    def copy_page(self, source: int, target: int) -> None: ...

    def touch_ahead(self, untouched: int) -> bool:
        """Take the memory of one of the pages from `untouched` on, which no step has written yet.

        False if enough of them have theirs.
        """
        return False

    def release(self, sequence: int) -> None:
        """Drop whatever is kept for a sequence outside its pages."""
        return


@dataclass(frozen=True, slots=True)
class EncoderInput:
    tokens: Sequence[int]
    token_types: Sequence[int]
    adapter: str | None = None
    """As in a `Step`."""


class EncoderRunner(Protocol):
    """An encoder's forward pass. No input's result depends on the others in its batch."""

    @property
    def adapters(self) -> Adapters: ...

    def forward(self, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
        """For each input, [tokens, hidden] last hidden states, or else its head's logits.

        Those are a classifier's [labels], or a language model's [vocabulary] after the last token.
        The results are valid until the next call.
        """
