"""One generation's output: from each row of logits to a token, its text, and perhaps the end."""

from typing import TYPE_CHECKING

from wasmllm.engine.banned_words import BannedWords
from wasmllm.engine.detokenizer import Detokenizer
from wasmllm.engine.sampling import Logits, Sampler, best_tokens, log_normaliser
from wasmllm.engine.stops import StopFinder
from wasmllm.inference import Candidate, Chunk, FinishReason, Options, TokenLogprob, ToolCall
from wasmllm.models.generator import GeneratorModel
from wasmllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from wasmllm.engine.grammar import Grammar
    from wasmllm.engine.tool_calls import ToolCalls


def describe(tokenizer: Tokenizer, logits: Logits, ids: list[int]) -> tuple[Candidate, ...]:
    normaliser = log_normaliser(logits)
    return tuple(
        Candidate(id, tokenizer.token_bytes(id), float(logits[id]) - normaliser) for id in ids
    )


class Output:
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
        self._alternatives = options.logprobs
        self._sampler = Sampler(options)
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

    def next(self, logits: Logits, history: list[int]) -> Chunk:
        """Choose the token after `history`. Overwrites the logits."""
        unadjusted = logits if self._alternatives is None else logits.copy()
        for rule in (self._grammar, self._tools, self._banned):
            if rule is not None:
                rule.mask(logits)
        token = self._sampler.sample(logits, history)
        self.generated += 1
        text = self._write(token)
        if self._alternatives is None:
            return Chunk(text, (token,))
        ids = [token, *best_tokens(unadjusted, self._alternatives).tolist()]
        chosen, *others = describe(self._model.tokenizer, unadjusted, ids)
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
