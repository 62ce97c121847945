"""Streams and futures as the host's functions give and take them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from wasmllm.ledger import Charge
from wasmllm.sandbox.core.tasks import Activity, Scheduler


class Source(Protocol):
    """Where items come from. Whoever changes an answer from another thread wakes the guest."""

    def readable(self) -> bool:
        """Whether it has items, or has ended."""

    def exhausted(self) -> bool: ...

    def take(self, count: int, /) -> Sequence[Any]:
        """At most so many; bytes, if the items are of `u8`."""

    def abandon(self) -> None:
        """The reader has gone."""


class Sink(Protocol):
    @property
    def abandoned(self) -> bool: ...

    def room(self) -> int: ...

    def put(self, items: Any, /) -> None: ...

    def finish(self, complete: bool, /) -> None:
        """It is not `complete` if the guest ended first."""


class Items:
    """A stream of what is at hand already. `charge` lasts for as long as the items are held."""

    def __init__(self, items: Sequence[Any], charge: Charge | None = None) -> None:
        self._items = items
        self._charge = charge
        self._taken = 0

    def readable(self) -> bool:
        return True

    def exhausted(self) -> bool:
        return self._taken >= len(self._items)

    def take(self, count: int) -> Sequence[Any]:
        items = self._items[self._taken : self._taken + count]
        self._taken += len(items)
        return items

    def abandon(self) -> None:
        self._items, self._charge = (), None


class Pending:
    """A future, or the result of an async function: there when `ready`, or from the time `due`."""

    def __init__(
        self,
        ready: Callable[[], object] = lambda: True,
        result: Callable[[], object] = lambda: None,
        cancel: Callable[[], object] = lambda: None,
        due: float = math.inf,
    ) -> None:
        self.due = due
        self._ready, self._result, self._cancel = ready, result, cancel
        self._is_over = False

    def readable(self) -> bool:
        return bool(self._ready()) or time.monotonic() >= self.due

    def exhausted(self) -> bool:
        return self._is_over

    def take(self, count: int) -> Sequence[Any]:
        self._is_over = True
        return [self._result()]

    def abandon(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._cancel()


class Stream:
    """A stream or a future that the guest has given away. The callee must `forward` it."""

    def __init__(self, source: Source, scheduler: Scheduler) -> None:
        self.source = source
        self._scheduler = scheduler

    def forward(self, sink: Sink) -> None:
        self._scheduler.start(transfer := Transfer(self.source, sink, self._scheduler))
        if isinstance(self.source, GuestSource):
            self.source.reader = transfer
        if transfer.ready():
            transfer.advance()

    def then(
        self, receive: Callable[[Any], object], lost: Callable[[], object] = lambda: None
    ) -> None:
        """For a future. It is `lost` if the guest ends without giving it a value."""
        self.forward(_Receiver(receive, lost))


class GuestSource:
    """The mark of a source that the guest writes to, which moves its `reader` along as it does."""

    reader: Activity | None = None


class Transfer(Activity):
    def __init__(self, source: Source, sink: Sink, scheduler: Scheduler) -> None:
        self._source, self._sink, self._scheduler = source, sink, scheduler
        self._is_over = False
        self.needs_guest = isinstance(source, GuestSource)

    def ready(self) -> bool:
        return not self._is_over and (
            self._is_done() or (self._source.readable() and self._sink.room() > 0)
        )

    def advance(self) -> None:
        if not self._is_done() and (items := self._source.take(self._sink.room())):
            self._sink.put(items)
        if self._is_done():
            self._scheduler.stop(self)
            self._end(complete=True)

    def close(self) -> None:
        self._end(complete=False)

    def _is_done(self) -> bool:
        return self._sink.abandoned or self._source.exhausted()

    def _end(self, complete: bool) -> None:
        self._is_over = True
        self._source.abandon()
        self._sink.finish(complete)


class _Receiver:
    def __init__(self, receive: Callable[[Any], object], lost: Callable[[], object]) -> None:
        self.abandoned = False
        self._receive, self._lost = receive, lost

    def room(self) -> int:
        return 1

    def put(self, items: Sequence[Any]) -> None:
        self.abandoned = True
        self._receive(items[0])

    def finish(self, complete: bool) -> None:
        if not self.abandoned:
            self._lost()
