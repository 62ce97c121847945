"""Keeps one tenant's large requests from holding Python's one lock for most of the time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import anyio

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
    place: anyio.Semaphore = field(default_factory=lambda: anyio.Semaphore(1))
    due: float = -math.inf


@dataclass
class Turn:
    """A large request's, from when its body has been read until the back end has it."""

    _lane: _Lane
    _seconds: float = 0.0
    _is_over: bool = False

    def charging(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        try:
            return work()
        finally:
            self._seconds += time.thread_time() - began

    def end(self) -> None:
        if not self._is_over:
            self._is_over, lane = True, self._lane
            lane.due = max(lane.due, time.monotonic() - FREE_SECONDS / PART) + self._seconds / PART
            lane.place.release()


class Pacing:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        self._lanes: dict[str, _Lane] = defaultdict(_Lane)
        self._arrivals: dict[str, float] = {}

    def note_arrival(self, tenant: str) -> None:
        self._arrivals[tenant] = time.monotonic()

    async def turn(self, tenant: str, deadline: Deadline) -> Turn:
        """One at a time for each tenant and, beside others, within its `PART`. It must `end`."""
        lane = self._lanes[tenant]
        with anyio.move_on_after(deadline.remaining()) as wait, deadline.waking(wait.cancel):
            await lane.place.acquire()
            try:
                await anyio.lowlevel.checkpoint_if_cancelled()  # It may have ended as it got here.
                while self._has_company(tenant, now := time.monotonic()):
                    if lane.due <= now:
                        return Turn(lane)
                    await anyio.sleep(min(lane.due - now, _LOOKING_SECONDS))
            except BaseException:
                lane.place.release()
                raise
            lane.due = -math.inf
            return Turn(lane)
        message = "`request_timeout_seconds` passed before the large body's turn to be parsed"
        raise InferenceError(ErrorKind.TIMED_OUT, f"{message}; send fewer or smaller ones")

    def _has_company(self, tenant: str, now: float) -> bool:
        since = now - COMPANY_SECONDS
        return any(at > since for name, at in self._arrivals.items() if name != tenant)
