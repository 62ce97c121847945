"""Keeps one tenant's large requests from holding Python's one lock for most of the time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import anyio
from anyio import to_thread

from wasmllm.calls import Deadline
from wasmllm.errors import ErrorKind, InferenceError

T = TypeVar("T")

PART = 0.1
"""Of the time, for each tenant. Parsing cannot be interrupted, so all others stand still in it."""
FREE_SECONDS = 0.1
"""So much work may come at once. It is more than a request with a few photographs takes."""
COMPANY_SECONDS = 1.0
_LOOKING_SECONDS = 0.05


@dataclass
class _Lane:
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    due: float = -math.inf


class Pacing:
    """Runs the work that grows with a request on threads. Only the event loop uses it."""

    def __init__(self, threads: int) -> None:
        self._threads = anyio.CapacityLimiter(threads)
        self._lanes: dict[str, _Lane] = defaultdict(_Lane)
        self._latest: str | None = None
        self._company_until = -math.inf

    def note_arrival(self, tenant: str) -> None:
        if self._latest not in (None, tenant):
            self._company_until = time.monotonic() + COMPANY_SECONDS
        self._latest = tenant

    async def run(self, work: Callable[[], T]) -> T:
        return await to_thread.run_sync(work, limiter=self._threads)

    async def run_in_turn(self, work: Callable[[], T], tenant: str, deadline: Deadline) -> T:
        """One at a time for each tenant and, beside others, within its `PART`."""
        lane = self._lanes[tenant]

        def charged() -> T:
            began, spent = time.monotonic(), time.thread_time()
            try:
                return work()
            finally:
                seconds = time.thread_time() - spent
                if time.monotonic() < self._company_until:
                    lane.due = max(lane.due, began - FREE_SECONDS / PART) + seconds / PART

        async with lane.lock:
            while not deadline.was_cut_short:
                if (left := min(lane.due, self._company_until) - time.monotonic()) <= 0:
                    return await self.run(charged)
                await anyio.sleep(min(left, _LOOKING_SECONDS))
        raise InferenceError(ErrorKind.RUNTIME, "the request has ended")
