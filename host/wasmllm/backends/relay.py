"""Calls that another machine answers: each is a task on an event loop in the background."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from wasmllm.backends.calls import Call
from wasmllm.engine.events import Ending, Progress, Request
from wasmllm.errors import ErrorKind, InferenceError, unexpected

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0

Report = Callable[[Progress], None]
Work = Callable[[Report], Awaitable[Ending]]


class Relay:
    """Closing a call cancels its task, wherever that waits, which no blocking client could do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Call, Request] = {}
        self._held: Counter[tuple[str, str]] = Counter()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="wasmllm-relay", daemon=True
        )
        self._thread.start()

    def start(self, request: Request, places: int, work: Work) -> Call:
        """Each tenant has `places` of its own for a model; the other side shares out the work."""
        task: Future[None]

        def cancel() -> None:
            self._forget(call)
            task.cancel()

        call = Call(request.tenant, cancel, acknowledge=lambda _: None)
        with self._lock:
            if self._closed:
                raise _shutting_down()
            if self._held[request.model, request.tenant] >= places:
                raise InferenceError(
                    ErrorKind.OVERLOADED,
                    f"`{request.model}` is at its `max_concurrent_requests` of {places}; try again",
                    _RETRY_SECONDS,
                )
            self._running[call] = request
            self._held[request.model, request.tenant] += 1
            task = asyncio.run_coroutine_threadsafe(self._run(call, work), self._loop)
        return call

    def running(self, model: str) -> int:
        with self._lock:
            return sum(count for (name, _), count in self._held.items() if name == model)

    def close(self, last: Callable[[], Awaitable[object]] | None = None) -> None:
        """Fail the calls in flight, then run `last` on the loop, and end it."""
        with self._lock:
            if self._closed:
                return
            self._closed, calls = True, list(self._running)
        for call in calls:
            call.deliver(_shutting_down())
        asyncio.run_coroutine_threadsafe(self._wind_down(last), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _run(self, call: Call, work: Work) -> None:
        try:
            ending = await work(call.deliver)
        except Exception as error:
            ending = unexpected(error, log)
        self._forget(call)
        call.deliver(ending)

    def _forget(self, call: Call) -> None:
        with self._lock:
            if request := self._running.pop(call, None):
                self._held -= Counter([(request.model, request.tenant)])

    async def _wind_down(self, last: Callable[[], Awaitable[object]] | None) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if last is not None:
            await last()
        await self._loop.shutdown_asyncgens()


def _shutting_down() -> InferenceError:
    return InferenceError(ErrorKind.RUNTIME, "the host is shutting down; try another")
