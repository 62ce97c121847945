"""What a guest waits for. All of it moves on the guest's own thread, whenever that waits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wasmllm.errors import LimitExceeded
from wasmllm.sandbox.guest import Guest, Trap
from wasmllm.sandbox.types import Type

Event = tuple[int, int, int]
"""What happened, the handle that it happened to, and how it went."""

NO_EVENT = (0, 0, 0)


@dataclass
class Task:
    """A call of an async export."""

    result_type: Type | None
    on_return: Callable[[Any], object]
    has_returned: bool = False
    result: Any = None


class Activity:
    """Something under way. It can `advance` when it is `ready`, which it is from `due` on."""

    due = math.inf
    needs_guest = True
    """Whether it is over once the guest's code has ended."""

    def ready(self) -> bool:
        raise NotImplementedError

    def advance(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """It will not go on."""


class Waitable:
    def __init__(self) -> None:
        self.handle = 0
        self.joined: WaitableSet | None = None

    def has_event(self) -> bool:
        raise NotImplementedError

    def take_event(self) -> Event:
        raise NotImplementedError

    def join(self, group: "WaitableSet | None") -> None:
        if self.joined:
            del self.joined.members[self]
        self.joined = group
        if group:
            group.members[self] = None


class WaitableSet:
    def __init__(self) -> None:
        self.members: dict[Waitable, None] = {}

    def has_event(self) -> bool:
        return any(member.has_event() for member in self.members)

    def take_event(self) -> Event:
        for member in self.members:
            if member.has_event():
                member.join(self)  # To the back, so that a busy one starves no other.
                return member.take_event()
        return NO_EVENT


class Scheduler:
    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._active: dict[Activity, None] = {}

    def start(self, activity: Activity) -> None:
        if len(self._active) >= self._guest.limits.max_handles:
            activity.close()
            raise LimitExceeded(
                f"it has {len(self._active)} streams and calls under way; "
                "wait for some, or raise `limits.max_handles`"
            )
        self._active[activity] = None

    def stop(self, activity: Activity) -> None:
        self._active.pop(activity, None)

    def step(self) -> None:
        """Advance each one that can, once."""
        for activity in list(self._active):
            if activity in self._active and activity.ready():
                activity.advance()

    def run(self, done: Callable[[], object]) -> None:
        active, guest = self._active, self._guest
        self.step()
        while not done():
            if not active:
                raise Trap("it waits for something that can never happen")
            guest.pace()
            due = min(activity.due for activity in active)
            guest.wait(lambda: any(activity.ready() for activity in active), due)
            self.step()

    def finish(self) -> None:
        """The guest's code has ended, but a stream that it only passed on still has to flow."""
        self.step()
        for activity in [each for each in self._active if each.needs_guest]:
            self.stop(activity)
            activity.close()
        while self._active and self._guest.handles:  # One may be the only reader of such a stream.
            self._guest.requests_left = 0  # It believes that it still has the handle.
            self._guest.drop(next(reversed(self._guest.handles)))
        self.run(lambda: not self._active)

    def close(self) -> None:
        while self._active:
            self._active.popitem()[0].close()
