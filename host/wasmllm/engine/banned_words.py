"""Keeping strings out of the output, however they would be cut into tokens."""

import bisect
import re
from collections.abc import Iterator, Sequence

import numpy as np

from wasmllm.runners.protocol import Ids

_Span = tuple[int, int]
"""A run of tokens, in the order of their bytes."""


class Spellings:
    """A vocabulary's bytes, searchable by prefix."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self.longest = max(map(len, tokens))
        self.order = np.array(sorted(range(len(tokens)), key=tokens.__getitem__), np.intp)
        self._sorted = sorted(tokens)

    def starting_with(self, prefix: bytes) -> _Span | None:
        first = bisect.bisect_left(self._sorted, prefix)
        if first == len(self._sorted) or not self._sorted[first].startswith(prefix):
            return None
        return first, bisect.bisect_right(self._sorted, prefix, key=lambda t: t[: len(prefix)])


class BannedWords:
    """Rules out each token that holds a banned word, or would complete one.

    All searching is done beforehand, so a token costs one look-up for each byte of a word.
    """

    def __init__(self, words: Sequence[str], spellings: Spellings) -> None:
        encoded = {word.encode() for word in words}
        self._spellings = spellings
        self._always = np.empty(0, np.intp)
        if short := [word for word in encoded if len(word) <= spellings.longest]:
            holds_word = re.compile(b"|".join(map(re.escape, short))).search
            self._always = np.flatnonzero([bool(holds_word(token)) for token in spellings.tokens])
        self._completing: dict[bytes, set[_Span]] = {}
        for word in encoded:
            for cut in range(max(1, len(word) - spellings.longest), len(word)):
                if span := spellings.starting_with(word[cut:]):
                    self._completing.setdefault(word[:cut], set()).add(span)
        self._longest = max(map(len, encoded))
        self._recent = b""

    def ruled_out(self) -> Iterator[Ids]:
        yield self._always
        endings = (self._recent[start:] for start in range(len(self._recent)))
        if spans := set[_Span]().union(*(self._completing.get(each, ()) for each in endings)):
            yield np.concatenate([self._spellings.order[first:end] for first, end in spans])

    def accept(self, token: int) -> None:
        self._recent = (self._recent + self._spellings.tokens[token])[-self._longest :]
