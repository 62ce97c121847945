"""Listens to each call for metrics and spans, which see the very usage that the caller gets."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from wasmllm.calls import Call
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import FinishReason, GenerateRequest, Outcome, Request, Usage

OTHER_MODEL = "(other)"


@dataclass
class CallRecord:
    """A recorder finds it filled in when its block ends."""

    operation: str
    model: str
    """One of the operator's names, or `OTHER_MODEL`."""
    request: Request[Any]
    began: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None
    usage: Usage = field(default_factory=Usage)
    finish_reason: FinishReason | None = None
    error: ErrorKind | None = None

    def fill_in(self, call: Call[Any], outcome: Outcome) -> None:
        self.usage, self.error = outcome.usage, call.error
        self.first_token_seconds = call.first_chunk_at and call.first_chunk_at - self.began
        if isinstance(self.request, GenerateRequest) or outcome.finish_reason == "cancelled":
            self.finish_reason = outcome.finish_reason


Recorder = Callable[[CallRecord], AbstractContextManager[object]]
"""Entered on the caller's thread, just before the call; left on any thread."""


class CallWatcher:
    def __init__(
        self, recorders: Sequence[Recorder], models: Callable[[], list[str]] | None
    ) -> None:
        """Without `models`, callers are held to names that the operator installed."""
        self._recorders = recorders
        self._models = models
        self._known: set[str] = set()

    def __call__(self, request: Request[Any]) -> Callable[[Call[Any] | Exception], None]:
        if request.operation is None:
            return lambda call: None
        record = CallRecord(request.operation, self._label(request.model), request)
        recording = ExitStack()
        for recorder in self._recorders:
            recording.enter_context(recorder(record))

        def watch(call: Call[Any] | Exception) -> None:
            if isinstance(call, Exception):
                record.error = call.kind if isinstance(call, InferenceError) else ErrorKind.RUNTIME
                recording.close()
            else:
                call.listen(partial(record.fill_in, call))
                call.listen(lambda _: recording.close())

        return watch

    def _label(self, model: str) -> str:
        if self._models is None or model in self._known:
            return model
        self._known = set(self._models())
        return model if model in self._known else OTHER_MODEL
