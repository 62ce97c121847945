"""One instance's way to the models: its grants, its time and its share of the host's memory."""

import math
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from wasmllm.calls import Backend, Call, Deadline
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Request, Result
from wasmllm.sandbox import Guest

_SHOWN_NAME_LENGTH = 100


@dataclass(frozen=True, slots=True)
class Access:
    backend: Backend
    guest: Guest
    tenant: str
    models: frozenset[str]

    def require(self, model: str) -> None:
        """Asked before anything else, so a guest cannot learn which other models exist."""
        if model not in self.models:
            name = model[:_SHOWN_NAME_LENGTH]
            raise InferenceError(
                ErrorKind.DENIED,
                f"the model {name!r} was not granted to this guest; add it to the component's "
                f"`ai_models` in spin.toml, or pass `--ai-model {shlex.quote(name)}` to "
                "`wasmllm run`",
            )

    def ask(self, request: Request[Result]) -> Result:
        with self.asking(request) as (call, deadline):
            return call.result(deadline)

    @contextmanager
    def asking(self, request: Request[Result]) -> Iterator[tuple[Call[Result], Deadline]]:
        """Submitting is the guest's own work, so it is done before the guest gives up its core."""
        self.guest.check()
        with closing(self.backend.submit(request)) as call, self.waiting() as deadline:
            yield call, deadline

    @contextmanager
    def waiting(self, seconds: float = math.inf) -> Iterator[Deadline]:
        """The deadline for a wait. When the instance's own time is up, the guest is stopped."""
        deadline = Deadline(min(seconds, self.guest.remaining()))
        try:
            with self.guest.on_cancel(deadline.expire), self.guest.resting():
                yield deadline
        finally:
            self.guest.check()


def size_of(values: Iterable[object]) -> int:
    """Bytes of memory, so that a million empty strings are not free."""
    return sum(map(sys.getsizeof, values))
