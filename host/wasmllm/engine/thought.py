"""The thought with which a model may begin its answer, and the budget that ends it."""

import math
from collections import deque
from enum import Enum, auto

from wasmllm.engine.detokenizer import Detokenizer
from wasmllm.engine.stops import StopFinder
from wasmllm.models.generator import GeneratorModel
from wasmllm.text.thinking import Thinking

_MAX_GAP_TOKENS = 2


class _Stage(Enum):
    BEFORE = auto()
    INSIDE = auto()
    GAP = auto()
    """The new lines between the thought and the answer."""
    OVER = auto()


class Thought:
    """Sees each token first, and hands on those that are the answer's.

    A tag that is a control token counts only as that token, so quoting one changes nothing.
    """

    def __init__(
        self, model: GeneratorModel, thinking: Thinking, budget: int | None, answer_is_bound: bool
    ) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._end_tokens = model.end_tokens
        self._tags = tags = thinking.tags
        self._budget = 0 if thinking.wanted is False else math.inf if budget is None else budget
        self._answer_is_bound = answer_is_bound
        self._opening = self._spell(tags.opening)
        self._closing = self._spell(tags.closing)
        self._has_tokens = self._closing[0] in tokenizer.control_tokens
        self._gap = [ids[0] for gap in ("\n", "\n\n") if len(ids := self._plain(gap)) == 1]
        self._detokenizer = Detokenizer(tokenizer, continues_text=True)
        self._finder = StopFinder([] if self._has_tokens else [tags.closing])
        self._forced: deque[int] = deque()
        self._held: list[int] = []
        self._unread, self._space, self._has_said = "", "", False
        self._is_past = False
        self._stage = _Stage.INSIDE if thinking.is_open else _Stage.BEFORE
        self.tokens = 0
        """Those between the tags."""
        if self._stage is _Stage.BEFORE and answer_is_bound:
            if thinking.wanted is False or not thinking.is_expected:
                # Under a mask even an unlikely tag can win, and such a model would never close it.
                self._stage = _Stage.OVER
            elif not self._has_tokens:
                # A mask cannot leave it to the model whether several tokens become a tag.
                self._forced += self._opening if thinking.wanted else []
                self._stage = _Stage.INSIDE if thinking.wanted else _Stage.OVER
        self._keep_budget()

    @property
    def forced(self) -> int | None:
        return self._forced[0] if self._forced else None

    @property
    def is_inside(self) -> bool:
        return self._stage is _Stage.INSIDE

    def widen(self, mask: bytes) -> bytes:
        """The answer's mask, with the tokens that may still come before the answer."""
        others = {_Stage.BEFORE: self._opening[:1], _Stage.GAP: self._gap}.get(self._stage)
        if not others:
            return mask
        wider = bytearray(mask)
        for token in others:
            wider[token // 8] |= 1 << token % 8
        return bytes(wider)

    def ruled_out(self) -> list[int]:
        """An answer that has to fit must come; and one thought is all there is."""
        if self.is_inside:
            return sorted(self._end_tokens) if self._answer_is_bound else []
        return [self._opening[0], *self._closing] if self._has_tokens and self._is_past else []

    def push(self, token: int, is_last: bool) -> list[int]:
        """Returns the tokens that turn out to be the answer's."""
        answer: list[int] = []
        if self._forced:
            self._forced.popleft()
        elif self._stage is _Stage.BEFORE:
            answer = self._begin(token, is_last)
        elif self.is_inside and token not in self._end_tokens:
            answer = self._think(token)
        elif self._stage is _Stage.GAP and token in self._gap:
            self._held.append(token)
            self._stage = _Stage.GAP if len(self._held) < _MAX_GAP_TOKENS else _Stage.OVER
        else:
            self._end(_Stage.OVER)
            answer = [token]
        if is_last:
            self._end(_Stage.OVER)
        self._keep_budget()
        return answer

    def take_text(self) -> str:
        text, self._unread = self._unread, ""
        return text

    def _begin(self, token: int, is_last: bool) -> list[int]:
        self._held.append(token)
        if self._has_tokens:
            if token == self._opening[0]:
                self._stage, self._held = _Stage.INSIDE, []
                self._forced += self._opening[1:]
                return []
        elif token not in self._end_tokens:
            text = b"".join(map(self._tokenizer.token_bytes, self._held)).lstrip()
            tag = self._tags.opening.encode()
            if text.startswith(tag):
                self._stage, self._held = _Stage.INSIDE, []
                self._say(text[len(tag) :].decode(errors="ignore"))
                return []
            if tag.startswith(text) and not is_last and len(self._held) <= len(tag):
                return []
        self._stage = _Stage.OVER
        return self._held

    def _think(self, token: int) -> list[int]:
        if self._has_tokens and token == self._closing[0]:
            self._end(_Stage.GAP)
            return []
        self.tokens += 1
        visible, closed = self._finder.push(self._detokenizer.push(token))
        self._say(visible)
        if closed is None:
            return []
        # The token that ends a tag can begin the answer, as `><` does. No mask has judged it.
        rest = "" if self._answer_is_bound else closed.removeprefix(self._tags.closing).lstrip()
        self._stage = _Stage.OVER if rest else _Stage.GAP
        return self._plain(rest)

    def _keep_budget(self) -> None:
        if self.is_inside and self.tokens >= self._budget:
            self._end(_Stage.GAP)
            self._forced += [*self._plain("\n"), *self._closing]

    def _end(self, stage: _Stage) -> None:
        if self.is_inside:
            self._say(self._finder.flush() + self._detokenizer.pending.rstrip("\ufffd"))
            self._is_past = True
        self._stage = stage

    def _say(self, text: str) -> None:
        """Without the white space at either end of the whole."""
        if not (words := text.rstrip()):
            self._space += text
            return
        self._unread += self._space + words if self._has_said else words.lstrip()
        self._space, self._has_said = text[len(words) :], True

    def _spell(self, tag: str) -> list[int]:
        name = tag[: tag.find(">") + 1] or tag
        id = self._tokenizer.raw.token_to_id(name)
        if id is None or id not in self._tokenizer.control_tokens:
            return self._plain(tag)
        return [id, *self._plain(tag.removeprefix(name))]

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode_fragment(text)
