"""Keeping strings out of the output, however they would be cut into tokens."""

import bisect
import re
from collections.abc import Iterator, Sequence

import numpy as np

from wasmllm.runners.protocol import Ids


class Spellings:
    """A vocabulary's bytes, searchable by prefix."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self._order = np.array(sorted(range(len(tokens)), key=tokens.__getitem__), np.intp)
        self._sorted = sorted(tokens)

    def starting_with(self, prefix: bytes) -> Ids:
        first = bisect.bisect_left(self._sorted, prefix)
        end = bisect.bisect_right(self._sorted, prefix, key=lambda token: token[: len(prefix)])
        return self._order[first:end]


class BannedWords:
    """Rules out each token that holds a banned word, or would complete one."""

    def __init__(self, words: Sequence[str], spellings: Spellings) -> None:
        encoded = [word.encode() for word in words]
        holds_word = re.compile(b"|".join(map(re.escape, encoded))).search
        self._spellings = spellings
        self._always = np.flatnonzero([bool(holds_word(token)) for token in spellings.tokens])
        self._endings: dict[bytes, list[bytes]] = {}
        for word in encoded:
            for cut in range(1, len(word)):
                self._endings.setdefault(word[:cut], []).append(word[cut:])
        self._longest = max(map(len, encoded))
        self._recent = b""

    def ruled_out(self) -> Iterator[Ids]:
        yield self._always
        for start in range(len(self._recent)):
            endings = self._endings.get(self._recent[start:], ())
            yield from map(self._spellings.starting_with, endings)

    def accept(self, token: int) -> None:
        self._recent = (self._recent + self._spellings.tokens[token])[-self._longest :]
