"""Lets coroutines wait for something that another thread changes."""

import asyncio
from collections import deque
from collections.abc import Callable


class Signal:
    def __init__(self) -> None:
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            # Asked again, as the change may have come before there was a waiter to tell.
            if not ready():
                await waiter

    def notify(self) -> None:
        """From any thread, after the change."""
        while self._waiters:
            try:
                waiter = self._waiters.popleft()
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)
            except (IndexError, RuntimeError):  # Another thread was first, or the loop has closed.
                return


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
