"""asyncio's event loop, on WASI's `poll` in the place of sockets and threads."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

# A command's world has no pollables. There, waiting for a model holds up the loop.
_HAS_POLLABLES = False
with suppress(ImportError):
    from wasmllm_sdk._bindings.imports import llm_polling, monotonic_clock, poll  # noqa: F401

    _HAS_POLLABLES = True


def adapt_asyncio(module: Any) -> None:
    module.new_event_loop = module.events.new_event_loop = Loop
    module.EventLoop = module.SelectorEventLoop = Loop


class _Selector:
    def __init__(self) -> None:
        self.waiting: dict[asyncio.Future[None], poll.Pollable] = {}

    def select(self, timeout: float | None) -> list[asyncio.Future[None]]:
        if not self.waiting:
            if timeout is None:
                raise RuntimeError("every task waits for another, so none can ever go on")
            if timeout:
                time.sleep(timeout)
            return []
        futures, pollables = list(self.waiting), list(self.waiting.values())
        with ExitStack() as stack:
            if timeout is not None:
                timer = monotonic_clock.subscribe_duration(int(timeout * 1e9))
                pollables.append(stack.enter_context(timer))
            return [futures[index] for index in poll.poll(pollables) if index < len(futures)]


class Loop(asyncio.BaseEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._selector = _Selector()

    async def until_ready(self, subscribe: Callable[[], "poll.Pollable"]) -> None:
        if not _HAS_POLLABLES:
            return await asyncio.sleep(0)
        future = self.create_future()
        with subscribe() as self._selector.waiting[future]:
            try:
                await future
            finally:
                del self._selector.waiting[future]

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        """There is one thread, so the function runs between two steps of the loop."""
        future = self.create_future()

        def run() -> None:
            if future.cancelled():
                return
            asyncio._set_running_loop(None)  # As on a thread, it may run a loop of its own.
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            finally:
                asyncio._set_running_loop(self)

        self.call_soon(run)
        return future

    def _process_events(self, futures: list[asyncio.Future[None]]) -> None:
        for future in futures:
            if not future.done():
                future.set_result(None)

    def _write_to_self(self) -> None:
        """No other thread can have to wake it."""
