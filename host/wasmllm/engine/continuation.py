"""One generation: how each token is to be chosen, and then its text, and perhaps the end."""

from collections import Counter, deque

import numpy as np

from wasmllm.engine.answer import AnswerWriter
from wasmllm.engine.banned_words import BannedWords
from wasmllm.engine.thought import Thought
from wasmllm.inference import Candidates, Chunk, FinishReason, Options, TokenLogprob, ToolCall
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import Pick, Picked, Sampling
from wasmllm.text.tokenizer import Tokenizer


def describe(tokenizer: Tokenizer, picked: Picked) -> Candidates:
    ids = tuple(picked.tokens)
    return Candidates(ids, tuple(map(tokenizer.token_bytes, ids)), tuple(picked.logprobs))


class Continuation:
    """All of its state belongs to the one request, so no batch or pre-emption can change it."""

    def __init__(
        self,
        model: GeneratorModel,
        options: Options,
        answer: AnswerWriter,
        *,
        max_tokens: int,
        thought: Thought | None = None,
        banned: BannedWords | None = None,
    ) -> None:
        self._model = model
        self._options = options
        seed = None if options.seed is None else options.seed % (1 << 64)
        self._random = np.random.default_rng(seed) if options.temperature > 0 else None
        self._draws: deque[float] = deque()
        self._counts: Counter[int] = Counter()
        bias = dict(options.logit_bias)
        self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        self._answer = answer
        self._thought = thought
        self._banned = banned
        self.max_tokens = max_tokens
        self.generated = 0
        self.finish_reason: FinishReason | None = None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._answer.tool_calls

    @property
    def reasoning_tokens(self) -> int:
        return self._thought.tokens if self._thought else 0

    def ask(self, row: int, history: list[int]) -> Pick:
        """For the token after `history`. It draws once a token, whatever the batch."""
        draw = self._draw(0)
        if self._draws:
            self._draws.popleft()
        thought = self._thought
        if thought and thought.forced is not None:
            return Pick(row, thought.forced, self._options.logprobs)
        mask = None if thought and thought.is_inside else self._answer.allowed()
        allowed = [thought.widen(mask) if thought else mask] if mask else []
        banned = list(self._banned.ruled_out()) if self._banned else []
        if thought and (ids := thought.ruled_out()):
            banned.append(np.array(ids, np.intp))
        sampling = Sampling(self._options, self._bias, history, self._counts, draw, allowed, banned)
        return Pick(row, sampling, self._options.logprobs)

    def guess(self, row: int, history: list[int], guesses: list[int]) -> Pick:
        """For a draft model, after its guesses so far. It leaves out the masks, and all state."""
        recent = history[-self._options.repeat_last_n :] + guesses if guesses else history
        draw = self._draw(len(guesses))
        return Pick(row, Sampling(self._options, self._bias, recent, self._counts, draw, (), ()), 0)

    def take(self, picked: Picked) -> Chunk:
        token = picked.tokens[0]
        self._counts[token] += 1
        self.generated += 1
        if self._banned:
            self._banned.accept(token)
        text = self._write(token)
        logprobs: tuple[TokenLogprob, ...] = ()
        if picked.logprobs:
            chosen, *others = describe(self._model.tokenizer, picked)
            logprobs = (TokenLogprob(chosen, tuple(others)),)
        thought = self._thought.take_text() if self._thought else ""
        return Chunk(text, (token,), logprobs, thought, self._answer.take_pieces())

    def _draw(self, ahead: int) -> float | None:
        """The random number of the token that is so many after the next."""
        if self._random is None:
            return None
        while len(self._draws) <= ahead:
            self._draws.append(self._random.random())
        return self._draws[ahead]

    def _write(self, token: int) -> str:
        is_last, answer = self.generated == self.max_tokens, self._answer
        tokens = self._thought.push(token, is_last) if self._thought else [token]
        text = ""
        for count, each in enumerate(tokens, 1):
            if not answer.finish_reason:
                text += answer.push(each, is_last and count == len(tokens))
        self.finish_reason = answer.finish_reason or (FinishReason.LENGTH if is_last else None)
        return text
