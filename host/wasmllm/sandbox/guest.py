"""All that the host keeps for one instance: its deadline, its handles and its capabilities."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from wasmllm import allocator
from wasmllm.config.limits import Limits
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ComponentError, LimitExceeded
from wasmllm.ledger import Account, Charge, Ledger
from wasmllm.sandbox.gauge import Gauge
from wasmllm.sandbox.processor import Processor, Turn

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HIGHEST_HANDLE = (1 << 28) - 1
"""The async ABI packs a handle and four more bits into 32."""
_UNCHARGED_BYTES = 64 << 10
_KEPT_PART = 32
"""A guest that is reused keeps at most one in this many of the handles that it may have."""


class Interrupted(ComponentError):
    """The host stopped the guest."""


class TimedOut(Interrupted):
    """The guest's time is up."""


class Cancelled(Interrupted):
    """Nobody wants the guest's work any more."""


class Trap(ComponentError):
    """The guest crashed, or broke a rule of its interfaces."""


class Exit(Exception):
    """The guest ended itself."""

    def __init__(self, code: int) -> None:
        self.code = code


class Guest:
    """Handles and hosts belong to the guest's own thread; any thread may use the rest."""

    def __init__(
        self,
        name: str,
        limits: Limits | None = None,
        timeout: float | None = None,
        ledger: Ledger | None = None,
        timeout_key: str = "limits.request_timeout_seconds",
        value_allowance: int | None = None,
    ) -> None:
        """With a `value_allowance`, a call's values may take that many times its host memory."""
        self.name = name
        self.limits = limits = limits or Limits()
        self.ledger = ledger or Ledger(name, TenantSettings())
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.failure: BaseException | None = None
        """What made a host call trap. A trap itself can carry only text."""
        self.hosts: dict[type, Any] = {}
        self.prepare: Callable[[type], object] | None = None
        """Asked to `provide` a class of host that the guest calls and does not have yet."""
        self.on_pause: Callable[[], object] | None = None
        """Called before each wait and at each tick, for news that has been held back till then."""
        self.handles: dict[int, Any] = {}
        self.requests_left = 0
        """How many more its instance may answer after this one."""
        self.is_waiting = False
        """Whether it has ended a request, and is fit for another."""
        self._passing_hosts: list[type] = []
        self._passing_actions: list[Callable[[], object]] = []
        self._timeout, self._timeout_key = timeout, timeout_key
        self._last_handle = 0
        self._memory = crossing = _host_memory(limits.host_memory_mib, self.ledger)
        if value_allowance:
            crossing = _host_memory(value_allowance * limits.host_memory_mib, self.ledger)
        self.transit = Transit(self, crossing)
        self.gauge: Gauge | None = None
        self._deferred: list[Callable[[], object]] = []
        self._changed = threading.Condition()
        self._cancelled: str | None = None
        self._interrupters: list[Callable[[], object]] = []
        self._share: tuple[Processor, Turn] | None = None

    def provide(self, host: T) -> T:
        """Answer the guest's calls with `host`, on every interface defined by its class."""
        self.hosts[type(host)] = host
        if close := getattr(host, "close", None):
            self.defer(close)
        return host

    def host(self, kind: type) -> Any:
        """None if the guest was not given one."""
        if kind not in self.hosts and self.prepare:
            self.prepare(kind)
        return self.hosts.get(kind)

    def defer(self, action: Callable[[], object]) -> None:
        """Run `action` on closing, after the handles have been closed."""
        self._deferred.append(action)

    def provide_for_request(self, prepare: Callable[[], object]) -> None:
        """What `prepare` provides and defers ends with the request, even if the instance stays."""
        hosts, actions = len(self.hosts), len(self._deferred)
        prepare()
        self._passing_hosts += list(self.hosts)[hosts:]
        self._passing_actions += self._deferred[actions:]
        del self._deferred[actions:]

    def end_request(self) -> None:
        """As `close`, unless it has `requests_left` and nothing of this one's: then it waits.

        It may keep only handles that say they `outlast_requests`, and no host that `is_held`.
        """
        if not self.requests_left:
            return self.close()
        held = list(self.handles.values())
        if len(held) <= self.limits.max_handles // _KEPT_PART:
            held = [x for x in held if not getattr(x, "outlast_requests", False)]
        if held := held + [x for x in self.hosts.values() if getattr(x, "is_held", False)]:
            kinds = ", ".join(sorted({type(each).__name__ for each in held}))
            logger.debug("%s is not reused, since it still holds: %s", self.name, kinds)
            return self.close()
        while self._passing_hosts:
            del self.hosts[self._passing_hosts.pop()]
        kept = [*self.hosts.values(), *self.handles.values()]
        ends = (getattr(each, "end_request", None) for each in kept)
        self._free([*filter(None, ends), *self._passing_actions])
        try:
            if self.gauge:
                self.gauge.weigh()  # It may have grown since the last tick, and now has no more.
        except LimitExceeded:
            return self.close()
        self.is_waiting = True
        return self._return_memory()

    def renew(self) -> None:
        """For its next request, whose time runs from now."""
        self.requests_left -= 1
        self.is_waiting, self._cancelled = False, None
        self.deadline = math.inf if self._timeout is None else time.monotonic() + self._timeout

    def close(self) -> None:
        """Free all that the guest held. Wasmtime runs no destructor after a trap or an exit."""
        self._deferred += self._passing_actions
        self._free(self._deferred, with_handles=True)
        self.hosts.clear()
        self.failure = self.prepare = None
        self._return_memory()

    def _return_memory(self) -> None:
        if self._memory.peak > 2 * allocator.LARGE_BYTES:
            self._memory.peak = 0
            allocator.return_free_memory()

    def _free(self, actions: list[Callable[[], object]], *, with_handles: bool = False) -> None:
        self._passing_actions.clear()
        self.on_pause = None
        while (has_handles := with_handles and self.handles) or actions:
            try:
                if has_handles:
                    self.drop(next(reversed(self.handles)))
                else:
                    actions.pop()()
            except Exception:
                logger.exception("could not free something that %s held", self.name)
        self.transit.settle()
        if share := self._share:
            self._share = None
            share[0].leave(share[1])

    def add(self, resource: object) -> int:
        if len(self.handles) >= self.limits.max_handles:
            _close(resource)
            raise LimitExceeded(
                f"it holds {len(self.handles)} handles; drop some, or raise `limits.max_handles`"
            )
        while (handle := self._last_handle % _HIGHEST_HANDLE + 1) in self.handles:
            self._last_handle = handle
        self._last_handle = handle
        self.handles[handle] = resource
        return handle

    def drop(self, handle: int) -> None:
        _close(self.handles.pop(handle))

    def charge(self, size: int = 0) -> Charge:
        """Count `size` bytes of the host's memory against the guest, and so against its tenant."""
        return Charge(self._memory, size)

    def spare_memory(self) -> int:
        """How many more bytes `charge` would take."""
        return int(self._memory.spare)

    def remaining(self) -> float:
        """Seconds until the deadline, as a value that any blocking call accepts for a time-out."""
        return min(max(0.0, self.deadline - time.monotonic()), 1e9)

    def check(self) -> None:
        """Raise `Interrupted` if the guest should stop."""
        if self._cancelled is not None:
            raise Cancelled(self._cancelled)
        if time.monotonic() >= self.deadline:
            raise TimedOut(
                f"it ran for over {self._timeout:g} s; "
                f"if it needs longer, raise `{self._timeout_key}`"
            )

    def cancel(self, reason: str) -> None:
        """Stop the guest, whether it computes or waits in a host call."""
        with self._changed:
            if self._cancelled is not None:
                return
            self._cancelled = reason
            interrupters = list(self._interrupters)
            self._changed.notify_all()
        for interrupt in interrupters:
            interrupt()

    @contextmanager
    def on_cancel(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Have the cancelling thread call `interrupt`, to end a wait inside the block."""
        with self._changed:
            self.check()
            self._interrupters.append(interrupt)
        try:
            yield
        finally:
            with self._changed:
                self._interrupters.remove(interrupt)

    def wait(self, ready: Callable[[], object], until: float = math.inf) -> None:
        """Block until `ready()`, or the time `until`. Whoever changes its answer calls `wake`."""
        if not ready() and time.monotonic() < until:
            with self.resting():
                self._block(ready, until)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def share(self, processor: Processor) -> None:
        """From now until it closes, it computes only in its turns. This waits for the first."""
        self._share = processor, (turn := processor.join(self.ledger, self.wake))
        processor.ask(turn)
        self._await_turn(turn)
        self.give_way()

    def give_way(self) -> None:
        """Before work in Python, in case others need the GIL more. Never with a lock held."""
        if (share := self._share) and share[0].is_contended:
            while seconds := share[0].pause_for_others(share[1]):
                time.sleep(seconds)

    def keep_place(self, keeps: bool) -> None:
        """Whether it goes before its tenant's other guests, to be done with its large values."""
        if self._share:
            turn = self._share[1]
            turn.place = turn.used if keeps else math.inf

    def pace(self, paused: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        """As `check`, and let others compute if it is their turn. Never with a lock held.

        `paused` wraps that wait, to stop any work that goes on without this thread.
        """
        self.check()
        if self.on_pause:
            self.on_pause()
        if self.gauge:
            if self.gauge.is_starting:
                return  # It must not be paused with memory that has not been charged.
            self.gauge.weigh()
        if self._share:
            processor, turn = self._share
            processor.offer(turn)
            if not turn.may_run:
                with paused():
                    self._await_turn(turn)
            self.give_way()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Around a wait, in which others may have its core."""
        if self.on_pause:
            self.on_pause()
        if self.gauge:
            self.gauge.weigh()
        if not self._share:
            yield
            return
        processor, turn = self._share
        processor.rest(turn)
        try:
            yield
        finally:
            processor.ask(turn)
            self._await_turn(turn)
            self.give_way()

    def _await_turn(self, turn: Turn) -> None:
        if not turn.may_run:
            self._block(lambda: turn.may_run, math.inf)

    def _block(self, ready: Callable[[], object], until: float) -> None:
        with self._changed:
            while not ready() and (left := until - time.monotonic()) > 0:
                self.check()
                self._changed.wait(min(left, self.remaining()))


class Transit:
    """What the values of one call cost the host while they cross. It is spent before it is used."""

    __slots__ = ("_charge", "_covered", "_guest", "_spent")

    def __init__(self, guest: Guest, account: Account) -> None:
        self._guest = weakref.proxy(guest)
        self._charge = Charge(account)
        self._covered = _UNCHARGED_BYTES
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._covered:
            is_first = not self._charge.size
            self._charge.resize(self._spent)
            self._covered = self._spent + _UNCHARGED_BYTES
            self._guest.pace()  # The epoch does not reach a guest that is in the host.
            if is_first:
                self._guest.keep_place(True)

    def settle(self) -> None:
        """The values have arrived. Whoever keeps one charges for it."""
        if self._charge.size:
            self._charge.close()
            self._guest.keep_place(False)
            self._covered = _UNCHARGED_BYTES
        self._spent = 0


def _host_memory(mib: int, ledger: Ledger) -> Account:
    return Account(
        mib << 20,
        lambda: LimitExceeded(
            f"it made the host hold over {mib} MiB; "
            "ask for less at a time, or raise `limits.host_memory_mib`"
        ),
        within=ledger.memory,
    )


def _close(resource: object) -> None:
    if close := getattr(resource, "close", None):
        close()
