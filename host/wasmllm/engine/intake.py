"""Turning requests for a generator into jobs, off the engine's thread."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING

from wasmllm.engine.answer import AnswerWriter
from wasmllm.engine.banned_words import BannedWords, Spellings
from wasmllm.engine.continuation import Continuation
from wasmllm.engine.growth import GrammarMemory, Meter
from wasmllm.engine.jobs import Answers, GenerateJob, Job, QueryJob
from wasmllm.engine.limits import GeneratorLimits
from wasmllm.engine.speculation import PromptLookup
from wasmllm.engine.thought import Thought
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, EvaluateRequest, GenerateRequest, Prompt, Tokens, Usage
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.workplace import Workplace
from wasmllm.text.pieces import TokenLimit
from wasmllm.text.tokenizer import check_ids

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from wasmllm.engine.grammar import Grammar
    from wasmllm.engine.tool_calls import ToolCalls


class Intake:
    """llguidance and the tables of the vocabulary load when a request first needs them."""

    def __init__(self, model: GeneratorModel, limits: GeneratorLimits, speculate: bool) -> None:
        self._model = model
        self._limits = limits
        reason = "and this model takes no more (`max_input_tokens`)"
        self._longest = TokenLimit(limits.max_input_tokens, reason)
        self._grammar_memory = GrammarMemory()
        # Checking a draft is exact only if a logit does not depend on what is computed with it.
        self._speculate = speculate and model.runner.batch_invariant
        self._loading = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def generation(
        self, number: int, request: GenerateRequest, workplace: Workplace
    ) -> GenerateJob:
        options = request.options
        check_ids(dict(options.logit_bias), self._model.vocabulary_size)
        prompt = self._model.prepare(request.prompt, workplace, self._longest)
        self._check_length(prompt.length, prompt.image_tokens)
        room = self._limits.max_total_tokens - len(prompt.tokens)
        meter = self._grammar_memory.meter(request.tenant)
        grammar = self._grammar(request, workplace, meter)
        tools = self._tools(request.prompt, workplace, meter)
        only_special = self._model.tokenizer.special_ids.issuperset(prompt.tokens)
        follows_text = not only_special
        if isinstance(request.prompt, Chat):
            follows_text = request.prompt.continue_final_message
        answer = AnswerWriter(
            self._model,
            options.stop,
            # A grammar sees a leading space, so the text must keep it.
            continues_text=follows_text or grammar is not None,
            grammar=grammar,
            tools=tools,
        )
        thought = None
        if prompt.thinking:
            budget = options.thinking_budget
            thought = Thought(self._model, prompt.thinking, budget, answer.is_bound)
        output = Continuation(
            self._model,
            options,
            answer,
            max_tokens=room if options.max_tokens is None else min(room, options.max_tokens),
            thought=thought,
            banned=self._banned(options.banned_words, meter),
        )
        return GenerateJob(
            number=number,
            tenant=request.tenant,
            tokens=list(prompt.tokens),
            wanted_from=len(prompt.tokens) - 1,
            attachment=prompt.attachment,
            output=output,
            prompt_tokens=max(0, prompt.length - request.paid_tokens),
            meter=meter,
            lookup=PromptLookup() if self._speculate else None,
        )

    def queries(self, number: int, request: EvaluateRequest) -> list[Job]:
        answers = Answers(len(request.queries), Usage(request.unpaid_tokens))
        jobs: list[Job] = []
        for index, query in enumerate(request.queries):
            prompt = self._model.prepare(Tokens(query.tokens))
            self._check_length(query.length)
            if prompt.attachment is not None:
                raise InferenceError(
                    ErrorKind.UNSUPPORTED,
                    "an encoder-decoder has no contexts; use a causal model, or plain generation",
                )
            job = QueryJob(
                number=number,
                tenant=request.tenant,
                tokens=list(query.tokens),
                wanted_from=query.length - query.scored - 1,
                model=self._model,
                query=query,
                index=index,
                answers=answers,
            )
            jobs.append(job)
        return jobs

    def _check_length(self, length: int, image_tokens: int = 0) -> None:
        if length > (limit := self._limits.max_input_tokens):
            images = f", {image_tokens} of them for images" if image_tokens else ""
            raise InferenceError(
                ErrorKind.TOO_LONG,
                f"the prompt has {length} tokens{images}, and this model takes at most "
                f"{limit} (`max_input_tokens`); shorten it",
            )

    def _grammar(
        self, request: GenerateRequest, workplace: Workplace, meter: Meter
    ) -> "Grammar | None":
        if request.options.constraint is None:
            return None
        from wasmllm.engine.grammar import Grammar, constraint_source

        vocabulary = self._vocabulary_for(request.options.constraint, workplace)
        source = workplace.grammar(constraint_source, request.options.constraint)
        return Grammar(vocabulary, source, meter)

    def _tools(self, prompt: Prompt, workplace: Workplace, meter: Meter) -> "ToolCalls | None":
        if not (isinstance(prompt, Chat) and prompt.may_call_tools):
            return None
        from wasmllm.engine.tool_calls import ToolCalls

        vocabulary = self._vocabulary_for(prompt.tools, workplace)
        return ToolCalls(prompt, self._model, vocabulary, workplace, meter)

    def _banned(self, words: tuple[str, ...], meter: Meter) -> BannedWords | None:
        if not words:
            return None
        spellings = self._spellings
        with meter:
            return BannedWords(words, spellings)

    def _vocabulary_for(self, input: object, workplace: Workplace) -> "LLTokenizer":
        """The first time, it loads while the workplace gets ready."""
        from wasmllm.engine.grammar import load_vocabulary

        with self._loading:
            if self._vocabulary is None:
                workplace.expect_grammar(input)
                self._vocabulary = load_vocabulary(self._model)
            return self._vocabulary

    @cached_property
    def _spellings(self) -> Spellings:
        tokenizer, ids = self._model.tokenizer, range(self._model.vocabulary_size)
        special = tokenizer.special_ids
        return Spellings([b"" if id in special else tokenizer.token_bytes(id) for id in ids])
