"""One generation: how each token is to be chosen, and then its text, and perhaps the end."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from wasmllm.engine.banned_words import BannedWords
from wasmllm.engine.detokenizer import Detokenizer
from wasmllm.engine.stops import StopFinder
from wasmllm.inference import Candidate, Chunk, FinishReason, Options, TokenLogprob, ToolCall
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import Pick, Picked, Sampling
from wasmllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from wasmllm.engine.grammar import Grammar
    from wasmllm.engine.tool_calls import ToolCalls


def describe(tokenizer: Tokenizer, picked: Picked) -> tuple[Candidate, ...]:
    scored = zip(picked.tokens, picked.logprobs, strict=True)
    return tuple(Candidate(id, tokenizer.token_bytes(id), logprob) for id, logprob in scored)


class Continuation:
    """All of its state belongs to the one request, so no batch or pre-emption can change it."""

    def __init__(
        self,
        model: GeneratorModel,
        options: Options,
        *,
        max_tokens: int,
        continues_text: bool,
        grammar: "Grammar | None" = None,
        tools: "ToolCalls | None" = None,
        banned: BannedWords | None = None,
    ) -> None:
        self._model = model
        self._options = options
        seed = None if options.seed is None else options.seed % (1 << 64)
        self._random = np.random.default_rng(seed) if options.temperature > 0 else None
        self._counts: Counter[int] = Counter()
        bias = dict(options.logit_bias)
        self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        self._detokenizer = Detokenizer(model.tokenizer, continues_text=continues_text)
        self._stops = StopFinder(options.stop)
        self._grammar = grammar
        self._tools = tools
        self._banned = banned
        self.max_tokens = max_tokens
        self.generated = 0
        self.finish_reason: FinishReason | None = None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._tools.calls() if self._tools else ()

    def ask(self, row: int, history: list[int]) -> Pick:
        """For the token after `history`. It draws once a token, whatever the batch."""
        draw = self._random.random() if self._random else None
        rules = self._grammar, self._tools
        allowed = [mask for rule in rules if rule and (mask := rule.allowed())]
        banned = list(self._banned.ruled_out()) if self._banned else ()
        sampling = Sampling(self._options, self._bias, history, self._counts, draw, allowed, banned)
        return Pick(row, sampling, self._options.logprobs)

    def take(self, picked: Picked) -> Chunk:
        token = picked.tokens[0]
        self._counts[token] += 1
        self.generated += 1
        text = self._write(token)
        if not picked.logprobs:
            return Chunk(text, (token,))
        chosen, *others = describe(self._model.tokenizer, picked)
        return Chunk(text, (token,), (TokenLogprob(chosen, tuple(others)),))

    def _write(self, token: int) -> str:
        text = "" if token in self._model.end_tokens else self._accept(token)
        calling = self._tools is not None and self._tools.calling
        pending = "" if calling else self._detokenizer.pending
        self.finish_reason = self._ending(token, calling)
        if self.finish_reason or self._stops.would_stop(text + pending.rstrip("\ufffd")):
            text += (self._tools.flush() if self._tools else "") + pending
        visible, stopped = self._stops.push(text)
        if stopped is not None:
            self.finish_reason = FinishReason.STOP
        return visible + self._stops.flush() if self.finish_reason else visible

    def _accept(self, token: int) -> str:
        for rule in (self._grammar, self._banned):
            if rule is not None:
                rule.accept(token)
        text = self._detokenizer.push(token)
        return self._tools.push(token, text) if self._tools else text

    def _ending(self, token: int, calling: bool) -> FinishReason | None:
        grammar = self._grammar or self._tools
        if token in self._model.end_tokens or (grammar is not None and grammar.finished):
            return FinishReason.TOOL_CALLS if calling else FinishReason.STOP
        return FinishReason.LENGTH if self.generated == self.max_tokens else None
