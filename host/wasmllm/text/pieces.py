"""Tokenising a long text in pieces, as the library holds about 500 bytes for each token.

Pieces overlap, and are joined only at a letter around which both gave the same tokens. Normalisers
and pre-tokenisers look no further than a word, or a run of digits or spaces. Within a word, BPE's
tokens are right if each neighbouring pair is; other models are joined only where a word begins.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tokenizers import Encoding

from wasmllm.errors import ErrorKind, InferenceError

PIECE_CHARACTERS = 64 << 10
OVERLAP_CHARACTERS = 1024
_AGREEING_TOKENS = 8

ANY_LETTER = re.compile(r"[^\W\d_]")
FIRST_LETTER = re.compile(r"(?<=[^\W\d_] )[^\W\d_]")


@dataclass(frozen=True, slots=True)
class TokenLimit:
    """Past it, the rest of a text of several pieces is not read."""

    tokens: int
    reason: str


ANY_TEXT = TokenLimit(2 << 20, "which is the most that one call may read")


@dataclass(frozen=True, slots=True)
class Piece:
    encoding: Encoding
    start: int
    """Where in the whole text the encoding's own begins."""
    kept: slice

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.encoding.ids
        return ids[self.kept]

    @property
    def offsets(self) -> list[tuple[int, int]]:
        offsets: list[tuple[int, int]] = self.encoding.offsets[self.kept]
        start = self.start
        return [(start + begin, start + end) for begin, end in offsets] if start else offsets


def in_pieces(
    text: str, encode: Callable[[str], Encoding], seams: re.Pattern[str], limit: TokenLimit
) -> Iterator[Piece]:
    """Their tokens, one after another, are those that `encode` gives the whole text."""

    def seam_after(place: int) -> int:
        # To `re`, ² and ½ are letters. To a pre-tokeniser they are digits, to be counted in threes.
        letters = (found.start() for found in seams.finditer(text, place) if found[0].isalpha())
        return next(letters, len(text))

    start, first, count, seam = 0, 0, 0, seam_after(PIECE_CHARACTERS)
    current = encode(text[: seam + OVERLAP_CHARACTERS])
    while seam + OVERLAP_CHARACTERS < len(text):
        next_start, next_seam = seam - OVERLAP_CHARACTERS, seam_after(seam + PIECE_CHARACTERS)
        following = encode(text[next_start : next_seam + OVERLAP_CHARACTERS])
        end, ours = _around(current, start, seam)
        next_first, theirs = _around(following, next_start, seam)
        if ours and ours == theirs:
            _check(count := count + end - first, limit)
            yield Piece(current, start, slice(first, end))
            current, start, first, seam = following, next_start, next_first, next_seam
        else:
            seam = seam_after(2 * seam - start)
            current = encode(text[start : seam + OVERLAP_CHARACTERS])
    if count:
        _check(count + len(current) - first, limit)
    yield Piece(current, start, slice(first, None))


def _around(encoding: Encoding, start: int, place: int) -> tuple[int, list[tuple[int, ...]]]:
    """The index of the token at a place in the whole text; and its neighbours, if it has enough."""
    index = encoding.char_to_token(place - start) or 0
    near, ids = range(index - _AGREEING_TOKENS, index + _AGREEING_TOKENS), encoding.ids
    if near.start < 0 or near.stop > len(ids):
        return index, []
    spans = (encoding.token_to_chars(each) or () for each in near)
    return index, [
        (ids[each], *(start + edge for edge in span))
        for each, span in zip(near, spans, strict=True)
    ]


def _check(count: int, limit: TokenLimit) -> None:
    if count > limit.tokens + 1:  # One may be a second BOS, which is dropped.
        message = f"the text has over {limit.tokens} tokens, {limit.reason}; shorten it"
        raise InferenceError(ErrorKind.TOO_LONG, message)
