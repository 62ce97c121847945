"""Decoding that the guest programs."""

from collections.abc import Iterable, Sequence
from typing import Self, Unpack

from wasmllm_sdk._bindings.imports import llm_contexts
from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._errors import InvalidInputError, calls_host
from wasmllm_sdk.llm._options import Options, host_options
from wasmllm_sdk.llm._prompts import Prompt, host_prompt
from wasmllm_sdk.llm._results import Completion, Stream, Token, token_of


class Context:
    """A sequence of tokens whose attention state the host keeps.

    It is freed when it is closed or dropped. A call that fails changes nothing.
    """

    @calls_host
    def __init__(self, model: str, prompt: Prompt | None = None) -> None:
        self.model = _values.text(model, "model")
        self._resource: llm_contexts.Context | None = llm_contexts.Context.open(model)
        if prompt is not None:
            self.append(prompt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._open.length()

    @property
    def tokens(self) -> list[int]:
        return self._open.tokens()

    @calls_host
    def end_tokens(self) -> frozenset[int]:
        """The ids with which the model ends a text."""
        return frozenset(self._open.end_tokens())

    @calls_host
    def append(self, more: Prompt | int) -> None:
        """Append text, messages, token ids or one id.

        The first text is read as a prompt; in later text, special tokens stay text. Messages close
        the assistant's turn, if there are tokens before them, and open a new one.
        """
        self._open.append(host_prompt([more] if isinstance(more, int) else more))

    @calls_host
    def fork(self) -> Self:
        """A copy that shares this context's attention state."""
        fork = object.__new__(type(self))
        fork.model, fork._resource = self.model, self._open.fork()
        return fork

    @calls_host
    def truncate(self, length: int) -> None:
        """Roll back to the first `length` tokens."""
        self._open.truncate(_values.unsigned(length, "length"))

    @calls_host
    def candidates(self, count: int = 1) -> list[Token]:
        """The likeliest next tokens, best first."""
        return [token_of(each) for each in self._open.candidates(_values.unsigned(count, "count"))]

    def score(self, continuations: Iterable[Prompt]) -> list[float]:
        """The log-probability of each continuation. Appends nothing."""
        return [sum(logprobs) for logprobs in self.score_tokens(continuations)]

    @calls_host
    def score_tokens(self, continuations: Iterable[Prompt]) -> list[list[float]]:
        """For each continuation, the log-probability of each of its tokens."""
        listed = [continuations] if isinstance(continuations, str) else continuations
        return self._open.score([host_prompt(continuation) for continuation in listed])

    def infer(self, **options: Unpack[Options]) -> Completion:
        """Hand over to the host's loop, and append what it generates."""
        with self.stream(**options) as pieces:
            return pieces.result()

    @calls_host
    def stream(self, **options: Unpack[Options]) -> Stream:
        """Likewise, as a stream. Until it ends, nothing else may change this context."""
        with host_options(options) as built:
            return Stream(self._open.generate(built))

    def close(self) -> None:
        if self._resource is not None:
            with self._resource:
                self._resource = None

    @property
    def _open(self) -> llm_contexts.Context:
        if self._resource is None:
            raise InvalidInputError("the context has been closed; open or fork another")
        return self._resource


@calls_host
def advance(
    steps: Iterable[tuple[Context, int | Sequence[int]]], candidates: int = 1
) -> list[list[Token]]:
    """Append tokens to several contexts of one model, run them as one batch, and return the
    likeliest next tokens of each."""
    batch = [
        llm_contexts.Step(context._open, _values.token_ids([ids] if isinstance(ids, int) else ids))
        for context, ids in steps
    ]
    answers = llm_contexts.advance(batch, _values.unsigned(candidates, "candidates"))
    return [[token_of(each) for each in answer] for answer in answers]
