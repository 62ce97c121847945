"""Lets coroutines wait for something that another thread changes."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel


class Signal:
    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            # anyio's own way in from a thread would make that thread wait for the loop.
            loop: Any = anyio.lowlevel.current_token().native_token
            changed = anyio.Event()
            self._wakers.add(wake := functools.partial(loop.call_soon_threadsafe, changed.set))
            try:
                # Asked again, as the change may have come before there was a waiter to tell.
                if not ready():
                    await changed.wait()
            finally:
                self._wakers.discard(wake)

    def notify(self) -> None:
        """From any thread, after the change."""
        while self._wakers:
            with suppress(KeyError, RuntimeError):  # Another thread was first, or the loop closed.
                self._wakers.pop()()
