"""Guessing the next tokens by finding the last few earlier in the sequence."""

from collections.abc import Sequence

MIN_MATCH = 3
MAX_DRAFT = 7
_MAX_PAUSE = 32


class PromptLookup:
    """Drafts are only ever checked against what the sampler chooses, so they change no output.

    A wrong draft costs arithmetic. So a draft is shorter than the match behind it, and each miss
    in a row doubles the pause before the next one.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = MIN_MATCH
        self._misses = 0
        self._pause = 0
        self._has_drafted = False

    def draft(self, tokens: Sequence[int], limit: int) -> list[int]:
        for index in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[index - MIN_MATCH : index])] = index
            self._indexed = index + 1
        if self._pause:
            self._pause -= 1
            return []
        position = self._followers.get(tuple(tokens[-MIN_MATCH:]))
        if position is None:
            return []
        match = MIN_MATCH
        while match < min(position, 2 * MAX_DRAFT):
            if tokens[position - match - 1] != tokens[-match - 1]:
                break
            match += 1
        self._has_drafted = True
        return list(tokens[position : position + min(match // 2, limit)])

    def report(self, accepted: int) -> None:
        """Say how many tokens of the last step's guesses were right, whoever made them."""
        if not self._has_drafted:
            return
        self._has_drafted = False
        self._misses = 0 if accepted else self._misses + 1
        self._pause = min(2**self._misses - 1, _MAX_PAUSE)
