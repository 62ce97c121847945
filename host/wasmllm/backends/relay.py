"""Calls that another machine answers: each is a task on an event loop in the background."""

import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import anyio
from anyio.from_thread import start_blocking_portal

from wasmllm.backends.checks import overloaded, shutting_down
from wasmllm.calls import Call
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import unexpected
from wasmllm.inference import Ending, Progress, Request, Result
from wasmllm.ledger import Places
from wasmllm.waking import Signal

log = logging.getLogger(__name__)

Report = Callable[[Progress], Awaitable[None]]
Errand = Callable[[Report], Awaitable[Ending]]


class Relay:
    """Closing a call cancels its task, wherever that waits, which no blocking client could do."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        # Each tenant has a model's places to itself; the other side shares out the work.
        self._places: Places[tuple[str, str]] = Places(
            lambda held, holder: held[holder] < config.model(holder[0]).request_places
        )
        self._lock = threading.Lock()
        self._running: dict[Call[Any], tuple[Request[Any], Signal]] = {}
        self._arrivals: deque[tuple[Call[Any], Errand, Signal]] = deque()
        self._changed = Signal()
        self._closed = False
        self._loop = ExitStack()
        self._portal = self._loop.enter_context(start_blocking_portal(name="wasmllm-relay"))
        self._dispatching = self._portal.start_task_soon(self._dispatch)

    def start(self, request: Request[Result], errand: Errand) -> Call[Result]:
        call: Call[Result] = Call()
        call.listen(lambda _: self._forget(call))
        with self._lock:
            if self._closed:
                raise shutting_down()
            if not self._places.take((request.model, request.tenant)):
                raise overloaded(request, self._config.model(request.model).request_places)
            self._running[call] = request, (forgotten := Signal())
            self._arrivals.append((call, errand, forgotten))
        self._changed.notify()
        return call

    def running(self, model: str) -> int:
        return sum(request.model == model for request, _ in self._running.copy().values())

    def close(self, last: Callable[[], Awaitable[object]] | None = None) -> None:
        """Fail the calls in flight, then run `last` on the loop, and end it."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for call in self._running.copy():
            call.deliver(shutting_down())
            self._forget(call)
        self._changed.notify()
        with self._loop:
            self._dispatching.result()
            if last is not None:
                self._portal.call(last)

    async def _dispatch(self) -> None:
        """The portal would start each task too, but would make its caller wait for the loop."""
        async with anyio.create_task_group() as group:
            while not self._closed:
                await self._changed.until(lambda: self._arrivals or self._closed)
                while self._arrivals:
                    group.start_soon(self._run, *self._arrivals.popleft())

    async def _run(self, call: Call[Any], errand: Errand, forgotten: Signal) -> None:
        async def run_errand() -> None:
            try:
                ending = await errand(call.adeliver)
            except Exception as error:
                ending = unexpected(error, log)
            self._forget(call)
            call.deliver(ending)

        async with anyio.create_task_group() as group:
            group.start_soon(run_errand)
            await forgotten.until(lambda: call not in self._running)
            group.cancel_scope.cancel()

    def _forget(self, call: Call[Any]) -> None:
        if known := self._running.pop(call, None):
            request, forgotten = known
            self._places.give_back((request.model, request.tenant))
            forgotten.notify()
