"""`wasmllm:llm/contexts`: decoding that the guest programs.

A context is only its token ids. The tenant's prefix cache holds their KV, so forks share pages
without any bookkeeping here. A step names a bookmark in place of the tokens that the model has
seen, and sends them all only if the model no longer knows it.
"""

import secrets
import uuid
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.generation import GenerationReader, Generations
from wasmllm.capabilities.llm.models import tokenize
from wasmllm.capabilities.llm.options import OptionsBuilder
from wasmllm.capabilities.llm.types import interface, read_prompt
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Answer,
    Bookmark,
    Candidates,
    Chat,
    EvaluateRequest,
    Image,
    Message,
    Prompt,
    Query,
    Tokens,
)
from wasmllm.ledger import Charge
from wasmllm.sandbox import Record, Variant

MAX_CONTEXT_TOKENS = 1 << 20
MAX_CONTINUATIONS = 256
MAX_CALL_TOKENS = 1 << 21
"""The lengths of the sequences of one `advance` or `score`, together."""
_NAME_BYTES = 16
"""Random, since the hosts of a cluster name bookmarks without asking each other."""


@dataclass(slots=True)
class _Family:
    """What a context shares with its forks."""

    access: Access
    generations: Generations
    model: str
    affinity: str = field(default_factory=lambda: uuid.uuid4().hex)
    end_tokens: tuple[int, ...] | None = None

    def evaluate(self, queries: Sequence[Query]) -> tuple[Answer, ...]:
        access = self.access
        request = EvaluateRequest(
            model=self.model, tenant=access.tenant, affinity=self.affinity, queries=tuple(queries)
        )
        evaluation = access.ask(request)
        if evaluation.answers:
            self.end_tokens = evaluation.end_tokens
        return evaluation.answers


class Context:
    def __init__(self, family: _Family) -> None:
        self._place = Charge(family.access.guest.ledger.contexts, 1)
        self.family = family
        self._tokens = array("I")
        self._paid = 0
        """How many of the tokens the model has run, and the tenant has been charged for."""
        self._bookmark: Bookmark | None = None
        """For a prefix of the tokens."""
        self._charge = family.access.guest.charge()
        self._generation: GenerationReader | None = None

    def append(self, more: Variant) -> None:
        self.require_idle()
        self._extend(self._encode(read_prompt(more)))

    def length(self) -> int:
        return len(self._tokens)

    def tokens(self) -> list[int]:
        return self._tokens.tolist()

    def fork(self) -> "Context":
        self._prefill()
        fork = Context(self.family)
        try:
            fork.commit(self._tokens, self._paid)
        except BaseException:
            fork.close()
            raise
        if self._bookmark:
            fork._bookmark = self._bookmark = replace(self._bookmark, is_last_use=False)
        return fork

    def truncate(self, length: int) -> None:
        self.require_idle()
        if length > len(self._tokens):
            raise _invalid(f"cannot roll back to {length} tokens: there are {len(self._tokens)}")
        del self._tokens[length:]
        self._paid = min(self._paid, length)
        if self._bookmark and self._bookmark.length > length:
            self._bookmark = replace(self._bookmark, length=length)
        self._charge.resize(self._tokens.itemsize * length)

    def candidates(self, count: int) -> Candidates:
        query = self.query(candidates=count)
        (answer,) = _evaluate([(self, query)])
        self.stepped(query, ())
        return answer.candidates

    def score(self, continuations: list[Variant]) -> list[tuple[float, ...]]:
        _check_count(len(continuations), MAX_CONTINUATIONS, "continuations in one call")
        self._require_tokens()
        endings: list[tuple[int, ...]] = []
        for continuation in continuations:
            endings.append(self._encode(read_prompt(continuation)))
            _check_call([len(self._tokens) + len(ending) for ending in endings])
        if not all(endings):
            raise _invalid("a continuation is empty, so it has no score; give it some text")
        if not endings:
            return []
        self._prefill()
        answers = _evaluate([(self, self.query(more, scored=len(more))) for more in endings])
        self._paid = len(self._tokens)
        return [answer.logprobs for answer in answers]

    def end_tokens(self) -> tuple[int, ...]:
        if self.family.end_tokens is None:
            # Every evaluation reports them; this is the smallest.
            self.family.evaluate([Query((0,))])
        return self.family.end_tokens or ()

    def generate(self, options: OptionsBuilder) -> GenerationReader:
        self.require_idle()
        self._require_tokens()
        self._generation = self.family.generations.start(
            self.family.model,
            Tokens(tuple(self._tokens)),
            options,
            self._generated,
            affinity=self.family.affinity,
            paid_tokens=self._paid,
        )
        return self._generation

    def close(self) -> None:
        self._tokens = array("I")
        self._charge.close()
        self._place.close()

    def query(self, more: Sequence[int] = (), *, candidates: int = 0, scored: int = 0) -> Query:
        """One that scores leaves the context where it is; any other is a step."""
        if not more:
            self._require_tokens()
        length = len(self._tokens) + len(more)
        _check_count(length, MAX_CONTEXT_TOKENS, "tokens in a context")
        # The last token runs again each time it is asked about, so it is never free, nor left out.
        paid, after = min(self._paid, length - 1), self._bookmark
        if after:
            is_last_use = after.is_last_use and not scored
            after = Bookmark(after.name, min(after.length, length - 1), is_last_use)
        tokens = (*self._tokens[after.length if after else 0 :], *more)
        name = None if scored else secrets.token_bytes(_NAME_BYTES)
        return Query(tokens, candidates, scored, paid, after, name)

    def in_full(self, query: Query) -> Query:
        earlier = self._tokens[: query.length - len(query.tokens)]
        return replace(query, tokens=(*earlier, *query.tokens), after=None)

    def stepped(self, query: Query, more: Sequence[int]) -> None:
        """The model has answered this query, which added `more`."""
        self.commit(more)
        if query.name:
            self._bookmark = Bookmark(query.name, query.length, is_last_use=True)

    def commit(self, more: Sequence[int], paid: int | None = None) -> None:
        """Append tokens that have been paid for: up to `paid`, or all."""
        self._extend(more)
        self._paid = len(self._tokens) if paid is None else paid

    def require_idle(self) -> None:
        if self._generation is not None and self._generation.running:
            raise _invalid("the context is generating; read that to its end, or drop it, first")

    def _require_tokens(self) -> None:
        if not self._tokens:
            raise _invalid("the context is empty; append a prompt first")

    def _generated(self, tokens: tuple[int, ...]) -> None:
        if self._place.size:
            self.commit(tokens)

    def _extend(self, more: Sequence[int]) -> None:
        length = len(self._tokens) + len(more)
        _check_count(length, MAX_CONTEXT_TOKENS, "tokens in a context")
        self._charge.resize(self._tokens.itemsize * length)
        self._tokens.extend(more)

    def _prefill(self) -> None:
        """Run the tokens now, or each sequence that starts with them would, side by side."""
        if len(self._tokens) - self._paid > 1:
            self.candidates(0)

    def _encode(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, Chat):
            parts = (part for message in prompt.messages for part in message.content)
            if any(isinstance(part, Image) for part in parts):
                raise InferenceError(
                    ErrorKind.UNSUPPORTED, "a context holds only tokens; use `chat` for images"
                )
            if self._tokens:
                return self._next_turns(prompt)
        return tokenize(self.family.access, self.family.model, prompt, bool(self._tokens))

    def _next_turns(self, chat: Chat) -> tuple[int, ...]:
        """What the template writes from the end of an answer, through `chat`, to the next answer.

        Templates render whole conversations only. Two that differ just in the earlier answer have
        exactly that ending in common.
        """
        renderings = []
        for answer in ("a", "b"):
            earlier = (Message("user", ("?",)), Message("assistant", (answer,)))
            whole = replace(chat, messages=earlier + chat.messages)
            renderings.append(tokenize(self.family.access, self.family.model, whole))
        first, second = renderings
        pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
        shared = next((count for count, (one, other) in pairs if one != other), 0)
        if not shared:
            raise InferenceError(
                ErrorKind.UNSUPPORTED,
                "this model's template cannot continue a conversation; open a new context with "
                "all the messages",
            )
        ending = first[-shared:]
        # The model may have closed its turn itself.
        return ending[1:] if ending[0] == self._tokens[-1] else ending


class Contexts:
    def __init__(self, access: Access, generations: Generations) -> None:
        self._access = access
        self._generations = generations

    def context_open(self, model: str) -> Context:
        self._access.require(model)
        return Context(_Family(self._access, self._generations, model))

    def advance(self, steps: list[Record], candidates: int) -> list[Candidates]:
        contexts: list[Context] = [step.context for step in steps]
        if not contexts:
            return []
        if len(set(contexts)) < len(contexts):
            raise _invalid("one context is named in two steps; fork it first")
        if len({context.family.model for context in contexts}) > 1:
            raise _invalid("the contexts belong to different models; advance each model's apart")
        for context in contexts:
            context.require_idle()
        _check_call([step.context.length() + len(step.tokens) for step in steps])
        queries = [step.context.query(step.tokens, candidates=candidates) for step in steps]
        answers = _evaluate(list(zip(contexts, queries, strict=True)))
        for step, query in zip(steps, queries, strict=True):
            step.context.stepped(query, step.tokens)
        return [answer.candidates for answer in answers]


def _evaluate(asked: Sequence[tuple[Context, Query]]) -> tuple[Answer, ...]:
    """A worker that was restarted, or is another replica's, knows no bookmark."""
    evaluate = asked[0][0].family.evaluate
    answers = evaluate([query for _, query in asked])
    return answers or evaluate([context.in_full(query) for context, query in asked])


def _check_call(lengths: list[int]) -> None:
    _check_count(sum(lengths), MAX_CALL_TOKENS, "tokens in the sequences of one call")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InferenceError(
            ErrorKind.TOO_LONG, f"{count} {what} are too many: the limit is {limit}; use fewer"
        )


def _invalid(message: str) -> InferenceError:
    return InferenceError(ErrorKind.INVALID_INPUT, message)


CONTEXTS = interface("contexts", Contexts, context=Context)
