"""The ends of streams and futures that a guest holds, and its async calls to the host."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from wasmllm.sandbox.core.machine import Boundary, Machine
from wasmllm.sandbox.core.streams import GuestSource, Pending, Source, Transfer
from wasmllm.sandbox.core.tasks import Activity, Event, Waitable
from wasmllm.sandbox.guest import Trap
from wasmllm.sandbox.types import PRIMITIVES, StreamType

WAITABLE = "stream, future or subtask"
BLOCKED = 0xFFFF_FFFF
STARTED, RETURNED = 1, 2

_COMPLETED, _DROPPED, _CANCELLED = range(3)
_CANCELLED_BEFORE_RETURNED = 4
_SUBTASK, _STREAM_READ, _STREAM_WRITE = 1, 2, 3
_FUTURE_OFFSET = 2
_MAX_COUNT = (1 << 28) - 1
_MAX_STEP = 1 << 18
"""The most items that one read moves. Those without a size are bounded by no buffer."""
_PLAIN = (PRIMITIVES - {"bool", "char", "string"}) | {None}
"""What a guest may send to itself. Its allocator and its handles have no part in such a copy."""


class Elements(Protocol):
    """How the items of a stream lie in memory."""

    size: int
    alignment: int

    def load_many(self, boundary: Boundary, pointer: int, count: int) -> Sequence[Any]: ...

    def store_many(self, boundary: Boundary, values: Sequence[Any], pointer: int) -> None: ...


class End(Waitable):
    """It is idle, or copies between its peer and a buffer until the guest has heard the outcome."""

    _event = 0

    def __init__(self, machine: Machine, kind: StreamType, elements: Elements) -> None:
        super().__init__()
        self.kind = kind
        self.is_done = False
        self.boundary: Boundary | None = None
        """None while it is idle."""
        self._machine = machine
        self._elements = elements
        self._pointer = self._left = self._copied = 0
        self._outcome: int | None = None

    def begin(self, boundary: Boundary, pointer: int, count: int) -> None:
        if self.boundary or self.is_done:
            raise Trap(f"it used a {self.kind} that is busy, or that has ended")
        if count > _MAX_COUNT:
            raise Trap(f"it passed a buffer of {count} items to a stream")
        if count and self._elements.size:
            boundary.check(pointer, count * self._elements.size, self._elements.alignment)
        self.boundary, self._pointer, self._left, self._copied = boundary, pointer, count, 0

    def cancel(self) -> int:
        if not self.boundary:
            raise Trap(f"it cancelled a {self.kind} that is not busy")
        if self._outcome is None:
            self._outcome = _CANCELLED
        return self.take_event()[2]

    def has_event(self) -> bool:
        return self._outcome is not None

    def take_event(self) -> Event:
        outcome, self._outcome, self.boundary = self._outcome or 0, None, None
        if self.kind.is_future:
            self.is_done = outcome != _CANCELLED
            return self._event + _FUTURE_OFFSET, self.handle, outcome
        self.is_done = outcome == _DROPPED
        return self._event, self.handle, outcome | self._copied << 4

    def check_droppable(self) -> None:
        if self.boundary:
            raise Trap(f"it let go of a {self.kind} that is busy")

    def _is_copying(self) -> bool:
        return self.boundary is not None and self._outcome is None

    def _count(self, count: int) -> None:
        self._pointer += count * self._elements.size
        self._left -= count
        self._copied += count


class ReadableEnd(End, Activity):
    _event = _STREAM_READ

    def __init__(self, machine: Machine, kind: StreamType, elements: Elements, source: Source):
        super().__init__(machine, kind, elements)
        self.source = source

    def begin(self, boundary: Boundary, pointer: int, count: int) -> None:
        super().begin(boundary, pointer, count)
        if self.ready():
            self.advance()
        if self._is_copying():
            self._machine.scheduler.start(self)
            if isinstance(self.source, GuestSource):
                self.source.reader = self

    def ready(self) -> bool:
        return self._is_copying() and self.source.readable()

    def advance(self) -> None:
        assert self.boundary is not None
        if self._left and not self.source.exhausted():
            if isinstance(self.source, GuestSource) and self.kind.element not in _PLAIN:
                raise Trap(f"it used both ends of a {self.kind}, which only numbers allow")
            items = self.source.take(min(self._left, _MAX_STEP))
            if not items and not self.source.exhausted():
                return  # The writer only asked whether anyone reads.
            self._elements.store_many(self.boundary, items, self._pointer)
            self._machine.guest.transit.settle()
            self._count(len(items))
        has_ended = self.source.exhausted() and not (self.kind.is_future and self._copied)
        self._outcome = _DROPPED if has_ended else _COMPLETED

    def take_event(self) -> Event:
        self._machine.scheduler.stop(self)
        return super().take_event()

    def close(self) -> None:
        self.join(None)
        self.source.abandon()


class WritableEnd(End, GuestSource):
    """The source of whoever holds the other end."""

    _event = _STREAM_WRITE
    _is_dropped = _is_abandoned = False

    def begin(self, boundary: Boundary, pointer: int, count: int) -> None:
        super().begin(boundary, pointer, count)
        if self._is_abandoned:
            self._outcome = _DROPPED
        self._move_reader()

    def drop(self) -> None:
        if self.kind.is_future and not self.is_done:
            raise Trap("it dropped a future without giving it a value")
        self._is_dropped = True
        self._move_reader()

    def readable(self) -> bool:
        return self._is_dropped or self._is_copying()

    def exhausted(self) -> bool:
        return self._is_dropped

    def take(self, count: int) -> Sequence[Any]:
        assert self.boundary is not None
        count = min(count, self._left)
        items = self._elements.load_many(self.boundary, self._pointer, count)
        self._machine.commit()
        self._machine.guest.transit.settle()
        self._count(count)
        # The host reads on to the end of a buffer: after a short write, many guests copy the rest.
        if not self._left or not isinstance(self.reader, Transfer):
            self._outcome = _COMPLETED
        return items

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._is_copying():
            self._outcome = _DROPPED

    def close(self) -> None:
        self.join(None)

    def _move_reader(self) -> None:
        if self.reader and self.reader.ready():
            self.reader.advance()


class Subtask(Waitable, Activity):
    """A call to the host that has not returned yet."""

    def __init__(self, machine: Machine, pending: Pending, deliver: Callable[[Any], object]):
        super().__init__()
        self.due = pending.due
        self.is_over = False
        """Whether the guest has heard how it ended."""
        self._scheduler = machine.scheduler
        self._pending = pending
        self._deliver = deliver
        self._state = STARTED

    def ready(self) -> bool:
        return self._pending.readable()

    def advance(self) -> None:
        self._scheduler.stop(self)
        self._deliver(self._pending.take(1)[0])
        self._state = RETURNED

    def cancel(self) -> int:
        if self.is_over:
            raise Trap("it cancelled a call that had ended")
        if self._state == STARTED:
            self._scheduler.stop(self)
            self._pending.abandon()
            self._state = _CANCELLED_BEFORE_RETURNED
        return self.take_event()[2]

    def has_event(self) -> bool:
        return self._state != STARTED and not self.is_over

    def take_event(self) -> Event:
        self.is_over = True
        return _SUBTASK, self.handle, self._state

    def close(self) -> None:
        self.join(None)
        self._pending.abandon()
