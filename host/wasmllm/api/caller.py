"""What a route is given, and what it gives back."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import msgspec
from anyio import CapacityLimiter, to_thread

from wasmllm.api.errors import ApiError
from wasmllm.api.keys import Tenant
from wasmllm.api.pacing import Turn
from wasmllm.calls import Backend, Call, Deadline
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Request, Result

T = TypeVar("T")

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]

_FIELD = re.compile(r"at `\$\.([^`]+)`$|field `([^`]+)`$")
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Stream:
    """An event that has a `type` is sent under that name."""

    events: Events
    ending: bytes = b"data: [DONE]\n\n"
    failing: Callable[[ApiError], Iterable[Json]] = lambda error: [error.body]
    """The events that take the place of the rest."""


@dataclass(frozen=True)
class Caller:
    backend: Backend
    tenant: Tenant
    deadline: Deadline
    path: str
    body: bytes
    threads: CapacityLimiter
    turn: Turn | None
    """Only a large body has one."""
    _calls: list[Call[Any]] = field(default_factory=list)

    async def parse(self, kind: type[T]) -> T:
        decode = partial(self._decode, kind)
        return await self.off_the_loop(decode) if self.turn else decode()

    def _decode(self, kind: type[T]) -> T:
        """Whatever the content type says: Spin's client sends none."""
        try:
            return msgspec.json.decode(self.body.removeprefix(b"\xef\xbb\xbf"), type=kind)
        except msgspec.ValidationError as error:
            problem = str(error)[:_SHOWN_CHARACTERS]
            field = _FIELD.search(problem)
            message = f"{problem.replace('`$.', '`')}; mend the request"
            raise ApiError(
                400, "invalid_value", message, field and (field[1] or field[2])
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            message = "the body is not valid JSON, or is nested too deeply; send a JSON object"
            raise ApiError(400, "invalid_json", message) from None

    def granted(self, model: str) -> str:
        """Asked before the back end, so that a tenant cannot learn which other models exist."""
        if not self.tenant.may_use(model):
            raise InferenceError(
                ErrorKind.DENIED,
                f"the model {model[:100]!r} was not granted to this key; add it to `models` under "
                f"`[tenants.{self.tenant.name}]`",
            )
        return model

    async def off_the_loop(self, work: Callable[[], T]) -> T:
        """For whatever grows with the request, and so would hold up the others."""
        work = partial(self.turn.charging, work) if self.turn else work
        return await to_thread.run_sync(work, limiter=self.threads)

    async def submit(self, requests: Iterable[Request[Result]]) -> list[Call[Result]]:
        calls = await self.off_the_loop(lambda: [self._submit(request) for request in requests])
        if self.turn:
            self.turn.end()
        return calls

    async def ask(self, request: Request[Result]) -> Result:
        [call] = await self.submit([request])
        return await call.aresult(self.deadline)

    def close(self) -> None:
        if self.turn:
            self.turn.end()
        self.deadline.expire()
        for call in self._calls:
            call.close()

    def _submit(self, request: Request[Result]) -> Call[Result]:
        self._calls.append(call := self.backend.submit(request))
        if self.deadline.was_cut_short:  # This thread may outlive its request, and submit more.
            call.close()
            raise InferenceError(ErrorKind.RUNTIME, "the request has ended")
        return call


Route = Callable[[Caller], Awaitable[object]]
"""Gives a whole answer, as anything that is written as JSON, or else a `Stream`."""
