"""Turning requests for a generator into jobs, off the engine's thread."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from wasmllm.engine.banned_words import BannedWords, Spellings
from wasmllm.engine.jobs import Answers, GenerateJob, Job, QueryJob
from wasmllm.engine.limits import GeneratorLimits
from wasmllm.engine.output import Output
from wasmllm.engine.pages import PageTable
from wasmllm.engine.speculation import PromptLookup
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, EvaluateRequest, GenerateRequest, Prompt, Tokens, Usage
from wasmllm.models.generator import GeneratorModel, PreparedPrompt

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from wasmllm.engine.grammar import Grammar
    from wasmllm.engine.tool_calls import ToolCalls


def check_ids(ids: Collection[int], vocabulary_size: int) -> None:
    for id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= id < vocabulary_size:
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                f"this model has no token {id}; use ids from 0 to {vocabulary_size - 1}",
            )


class Intake:
    """llguidance and the tables of the vocabulary load when a request first needs them."""

    def __init__(self, model: GeneratorModel, limits: GeneratorLimits, speculate: bool) -> None:
        self._model = model
        self._limits = limits
        # Checking a draft is exact only if a logit does not depend on what is computed with it.
        self._speculate = speculate and model.runner.batch_invariant

    def generation(self, number: int, request: GenerateRequest) -> GenerateJob:
        options = request.options
        check_ids(dict(options.logit_bias), self._model.vocabulary_size)
        prompt = self._prepare(request.prompt)
        room = self._limits.max_total_tokens - len(prompt.tokens)
        grammar, tools = self._grammar(request), self._tools(request.prompt)
        special = self._model.tokenizer.special_ids
        follows_text = not isinstance(request.prompt, Chat) and not special.issuperset(
            prompt.tokens
        )
        banned = options.banned_words
        output = Output(
            self._model,
            options,
            max_tokens=room if options.max_tokens is None else min(room, options.max_tokens),
            # A grammar sees a leading space, so the text must keep it.
            continues_text=follows_text or grammar is not None,
            grammar=grammar,
            tools=tools,
            banned=BannedWords(banned, self._spellings) if banned else None,
        )
        return GenerateJob(
            number=number,
            tenant=request.tenant,
            tokens=list(prompt.tokens),
            table=self._table(request.tenant, prompt),
            wanted_from=len(prompt.tokens) - 1,
            attachment=prompt.attachment,
            output=output,
            prompt_tokens=max(0, prompt.length - request.paid_tokens),
            lookup=PromptLookup() if self._speculate else None,
        )

    def queries(self, number: int, request: EvaluateRequest) -> list[Job]:
        answers = Answers(len(request.queries), Usage(request.unpaid_tokens))
        jobs: list[Job] = []
        for index, query in enumerate(request.queries):
            prompt = self._prepare(Tokens(query.tokens))
            if prompt.attachment is not None:
                raise InferenceError(
                    ErrorKind.UNSUPPORTED,
                    "an encoder-decoder has no contexts; use a causal model, or plain generation",
                )
            job = QueryJob(
                number=number,
                tenant=request.tenant,
                tokens=list(query.tokens),
                table=self._table(request.tenant, prompt),
                wanted_from=len(query.tokens) - query.scored - 1,
                model=self._model,
                query=query,
                index=index,
                answers=answers,
            )
            jobs.append(job)
        return jobs

    def _prepare(self, prompt: Prompt) -> PreparedPrompt:
        if isinstance(prompt, Tokens):
            check_ids(prompt.ids, self._model.vocabulary_size)
        prepared = self._model.prepare(prompt)
        if not prepared.tokens:
            raise InferenceError(
                ErrorKind.INVALID_INPUT, "the prompt is empty; give the model something to continue"
            )
        if prepared.length > (limit := self._limits.max_input_tokens):
            images = (
                f", {prepared.image_tokens} of them for images" if prepared.image_tokens else ""
            )
            raise InferenceError(
                ErrorKind.TOO_LONG,
                f"the prompt has {prepared.length} tokens{images}, and this model takes at most "
                f"{limit} (`max_input_tokens`); shorten it",
            )
        return prepared

    def _table(self, tenant: str, prompt: PreparedPrompt) -> PageTable:
        """Scoped by tenant, so that nobody learns another's prompt from how fast theirs runs."""
        if not self._model.runner.pages_hold_all_state:
            return PageTable(None)
        return PageTable((tenant, None if prompt.attachment is None else prompt.attachment.digest))

    def _grammar(self, request: GenerateRequest) -> "Grammar | None":
        if request.options.constraint is None:
            return None
        from wasmllm.engine.grammar import Grammar, constraint_source

        return Grammar(self._vocabulary, constraint_source(request.options.constraint))

    def _tools(self, prompt: Prompt) -> "ToolCalls | None":
        if not (isinstance(prompt, Chat) and prompt.may_call_tools):
            return None
        from wasmllm.engine.tool_calls import ToolCalls

        return ToolCalls(prompt, self._model, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from wasmllm.engine.grammar import load_vocabulary

        return load_vocabulary(self._model)

    @cached_property
    def _spellings(self) -> Spellings:
        tokenizer = self._model.tokenizer
        return Spellings(
            [
                b"" if id in tokenizer.special_ids else tokenizer.token_bytes(id)
                for id in range(self._model.vocabulary_size)
            ]
        )
