"""A back end that tells watchers of each call. They see the very usage that the caller gets."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from wasmllm.engine.events import Work
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Backend,
    Chat,
    Chunk,
    Deadline,
    DetokenizeRequest,
    Embeddings,
    EmbedRequest,
    EvaluateRequest,
    Evaluation,
    FinishReason,
    GenerateRequest,
    Generation,
    ModelStatus,
    Outcome,
    Relevance,
    RerankRequest,
    TokenizeRequest,
    Usage,
)

OTHER_MODEL = "(other)"

Asked = TypeVar("Asked", bound=Work)
Result = TypeVar("Result", Embeddings, Relevance, Evaluation)


@dataclass
class Record:
    """One call. A watcher finds it filled in when its block ends."""

    operation: str
    model: str
    """One of the operator's names, or `OTHER_MODEL`."""
    request: Work
    began: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None
    usage: Usage = field(default_factory=Usage)
    finish_reason: FinishReason | None = None
    error: ErrorKind | None = None

    def fail(self, error: InferenceError, deadline: Deadline) -> None:
        """A wait also times out when its client leaves, and that is no fault."""
        if error.kind is ErrorKind.TIMED_OUT and deadline.was_cut_short:
            self.finish_reason = FinishReason.CANCELLED
        else:
            self.error = error.kind


Watcher = Callable[[Record], AbstractContextManager[object]]
"""Entered on the caller's thread, just before the call; left on any thread."""


class Observed:
    def __init__(self, backend: Backend, watchers: Sequence[Watcher], granted_names: bool) -> None:
        self._backend = backend
        self._watchers = watchers
        self._granted_names = granted_names
        self._known: set[str] = set()

    def generate(self, request: GenerateRequest) -> Generation:
        operation = "chat" if isinstance(request.prompt, Chat) else "text_completion"
        with ExitStack() as watching:
            record = self._begin(operation, request, watching)
            try:
                generation = self._backend.generate(request)
            except InferenceError as error:
                record.error = error.kind
                raise
            return _ObservedGeneration(generation, record, watching.pop_all())

    def embed(self, request: EmbedRequest, deadline: Deadline) -> Embeddings:
        return self._watch("embeddings", self._backend.embed, request, deadline)

    def rerank(self, request: RerankRequest, deadline: Deadline) -> Relevance:
        return self._watch("rerank", self._backend.rerank, request, deadline)

    def evaluate(self, request: EvaluateRequest, deadline: Deadline) -> Evaluation:
        return self._watch("evaluate", self._backend.evaluate, request, deadline)

    def tokenize(self, request: TokenizeRequest, deadline: Deadline) -> tuple[int, ...]:
        return self._backend.tokenize(request, deadline)

    def detokenize(self, request: DetokenizeRequest, deadline: Deadline) -> str:
        return self._backend.detokenize(request, deadline)

    def models(self) -> list[str]:
        return self._backend.models()

    def status(self) -> list[ModelStatus]:
        return self._backend.status()

    def close(self) -> None:
        self._backend.close()

    def _watch(
        self,
        operation: str,
        call: Callable[[Asked, Deadline], Result],
        request: Asked,
        deadline: Deadline,
    ) -> Result:
        with ExitStack() as watching:
            record = self._begin(operation, request, watching)
            try:
                result = call(request, deadline)
            except InferenceError as error:
                record.fail(error, deadline)
                raise
            record.usage = result.usage
            return result

    def _begin(self, operation: str, request: Work, watching: ExitStack) -> Record:
        record = Record(operation, self._label(request.model), request)
        for watcher in self._watchers:
            watching.enter_context(watcher(record))
        return record

    def _label(self, model: str) -> str:
        if self._granted_names or model in self._known:
            return model
        self._known = set(self._backend.models())
        return model if model in self._known else OTHER_MODEL


class _ObservedGeneration:
    def __init__(self, generation: Generation, record: Record, watching: ExitStack) -> None:
        self._generation = generation
        self._record = record
        self._watching = watching
        self._lock = threading.Lock()

    def read(self, deadline: Deadline) -> Chunk | None:
        record = self._record
        record.error = None
        try:
            chunk = self._generation.read(deadline)
        except InferenceError as error:
            record.fail(error, deadline)
            raise
        if chunk is not None and record.first_token_seconds is None:
            record.first_token_seconds = time.monotonic() - record.began
        return chunk

    def close(self) -> Outcome:
        outcome, record = self._generation.close(), self._record
        with self._lock:
            record.usage, record.finish_reason = outcome.usage, outcome.finish_reason
            if outcome.finish_reason is FinishReason.ERROR:
                record.error = record.error or ErrorKind.RUNTIME
            self._watching.close()
        return outcome
