"""Divides the cores between tenants by weight, and a tenant's part evenly between its guests.

The system's scheduler shares by thread, so whoever starts the most guests would get the most. Here
a guest needs a turn to compute, and there are as many turns as cores. It offers its turn up at each
tick of the epoch, and gives it up when it waits. The order is that of start-time fair queueing.

Turns do not share the GIL, which has no queue: a guest that calls the host in a loop takes it back
before a waiter has woken, and a small request needs it dozens of times. So such a guest stays out
of Python for the moment in which a request arrives, or a neighbour that has had less is there.
"""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from wasmllm.ledger import Ledger

SLICE_SECONDS = 0.01
"""How long a turn lasts beside another tenant."""
LONE_SLICE_SECONDS = 0.05
"""Each change of turns idles a core for a moment, which a lone tenant should not notice."""
LIGHT_SECONDS = 0.05
"""A lone tenant's guest runs for this long beside the turns, so small requests never queue."""
_LIGHT_DUTY = 0.05
"""The part of a guest's waits that is taken off that time."""
_COMPANY_SECONDS = 1.0
"""A tenant is alone once no other has had a guest for this long."""
MOMENT_SECONDS = 0.001
"""From one sign of a small request's work to the next."""
_PATIENCE_SECONDS = 0.04
"""The longest that a tenant gives way at a stretch. In the long run it is half of the time."""
_LARGE_CALL_SECONDS = 1.0
"""For so long a guest with large values keeps its place among its tenant's, so few hold any."""


@dataclass(eq=False)
class _Tenant:
    weight: float
    guests: int = 0
    running: int = 0
    began: float = 0.0
    """The sum of the times at which its running turns began."""
    line: list[tuple[float, int, "Turn"]] = field(default_factory=list)
    used: float = 0.0
    """Seconds for each unit of weight."""
    each: float = 0.0
    """The seconds that each of its guests would have had by now, if all ran at once."""
    paused_until: float = 0.0
    patient_from: float = 0.0
    """When it will have made up for the time that it gave way."""

    def due(self, now: float) -> float:
        """What it will have used when its turns end, which may be overdue. The lowest is first."""
        seconds = max(self.running * SLICE_SECONDS, self.running * now - self.began)
        return self.used + seconds / self.weight

    def pause(self, start: float, until: float) -> None:
        """Time in which several of its guests give way counts once."""
        if (added := until - max(start, self.paused_until)) > 0:
            self.patient_from = max(self.patient_from, start - _PATIENCE_SECONDS) + 2 * added
            self.paused_until = until


class Turn:
    """One guest's claim on a core. Its thread passes it to the `Processor`, which may `wake` it."""

    def __init__(self, ledger: Ledger, tenant: _Tenant, wake: Callable[[], object]) -> None:
        self.ledger, self.tenant, self.wake = ledger, tenant, wake
        self.may_run = False
        self.is_loose = False
        """Whether it runs beside the turns."""
        self.since = self.used = self.burst = 0.0
        self.paused_at: float | None = None
        self.place = math.inf
        """What it had used when it took up the large values that it holds."""


class Processor:
    """Only decides. It never blocks, and knows the time only from `clock`."""

    def __init__(self, cores: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._cores, self._clock = cores, clock
        self._lock = threading.Lock()
        self._tenants: WeakKeyDictionary[Ledger, _Tenant] = WeakKeyDictionary()
        self._present: dict[Ledger, _Tenant] = {}
        self._latest: _Tenant | None = None
        self._company_until = 0.0
        self._running = self._loose = self._waiting = 0
        self._floor = 0.0
        """What the last tenant to get a turn had used. Nobody saves up credit below it."""
        self._order = itertools.count()
        self._arrival_until = 0.0
        self._claim: tuple[_Tenant | None, float, float] = None, 0.0, 0.0
        """Who has asked least of those at work in Python, how much, and until when that counts."""
        self.is_contended = False
        """False only if `pause_for_others` has nothing to do, which saves each host call a call."""

    @property
    def is_shared(self) -> bool:
        """Whether a guest computes beside another tenant, and so should `offer` at every slice."""
        return bool(self._running) and self._has_company(self._clock())

    def note_arrival(self) -> None:
        """For the event loop, when a connection or a request has come."""
        self._arrival_until = self._clock() + MOMENT_SECONDS
        self.is_contended = True

    def pause_for_others(self, turn: Turn) -> float:
        """For a guest that is about to work in Python: how long to sleep before asking again.

        It takes no lock, as a race costs only one moment.
        """
        now, tenant = self._clock(), turn.tenant
        if turn.paused_at is not None:
            turn.burst -= now - turn.paused_at
            tenant.pause(turn.paused_at, now)  # On a busy machine it wakes late.
        burst = turn.burst + now - turn.since
        until = self._arrival_until if burst > SLICE_SECONDS else 0.0
        if self._has_company(now):
            demand = burst + SLICE_SECONDS * max(0, tenant.running + len(tenant.line) - 1)
            holder, least, held_until = self._claim
            if now >= held_until or holder is tenant or demand < least:
                self._claim = tenant, demand, now + MOMENT_SECONDS
            elif demand >= least + SLICE_SECONDS / 2:
                until = max(until, held_until)
        else:
            self.is_contended = now < self._arrival_until
        if until > now >= tenant.patient_from:
            tenant.pause(now, until)
        seconds = max(0.0, min(until, tenant.paused_until) - now)
        turn.paused_at = now if seconds else None
        return seconds

    def join(self, ledger: Ledger, wake: Callable[[], object]) -> Turn:
        """Whoever joins must `leave`."""
        with self._lock:
            if (tenant := self._tenants.get(ledger)) is None:
                tenant = self._tenants[ledger] = _Tenant(ledger.weight)
            if self._latest and self._latest is not tenant:
                self._company_until = self._clock() + _COMPANY_SECONDS
            self._present[ledger] = self._latest = tenant
            tenant.guests += 1
            if tenant.guests == len(self._present) == 1:
                self.is_contended = False  # Nobody is there to give way.
        return Turn(ledger, tenant, wake)

    def ask(self, turn: Turn) -> None:
        """For a guest that starts, or has waited. If it `may_run` only later, it is woken."""
        with self._lock:
            now = self._clock()
            turn.burst = max(0.0, turn.burst - (now - turn.since) * _LIGHT_DUTY)
            # A guest that runs can outgrow its tenant's memory before that is noticed.
            is_crowded = self._waiting or turn.ledger.memory.is_limited
            if self._is_light(turn, now) and not (is_crowded and self._loose >= self._cores):
                turn.may_run, turn.is_loose, turn.since = True, True, now
                self._loose += 1
                return
            self.is_contended = True
            self._line_up(turn)
            granted = self._fill(now)
            # A tenant that is owed a core does not wait for the tick at which it is given up.
            if not turn.may_run and self._is_owed(turn.tenant, now):
                granted.append(self._grant(turn.tenant, now))
        _wake(granted, turn)

    def offer(self, turn: Turn) -> None:
        """For a guest that can pause here. Afterwards it `may_run` on, or is woken when it may."""
        now = self._clock()
        # A turn begins just after a tick, so at the next it is a little short of its length.
        length = SLICE_SECONDS if self._has_company(now) else LONE_SLICE_SECONDS
        if not turn.may_run or now - turn.since < 0.75 * length:
            return
        with self._lock:
            was_loose = turn.is_loose
            self._stop(turn, now)
            if was_loose and not self._waiting and self._is_light(turn, now):
                turn.may_run = turn.is_loose = True
                self._loose += 1
                return
            self._line_up(turn)
            granted = self._fill(now)
        _wake(granted, turn)

    def rest(self, turn: Turn) -> None:
        """For a guest that waits for something else, or no longer wants the turn it asked for."""
        with self._lock:
            now, tenant = self._clock(), turn.tenant
            if turn.may_run:
                self._stop(turn, now)
            elif tenant.line:
                others = [entry for entry in tenant.line if entry[2] is not turn]
                self._waiting -= len(tenant.line) - len(others)
                tenant.line = sorted(others)
            if not self._waiting:
                return
            granted = self._fill(now)
        _wake(granted, turn)

    def leave(self, turn: Turn) -> None:
        self.rest(turn)
        with self._lock:
            turn.tenant.guests -= 1
            if not turn.tenant.guests:
                del self._present[turn.ledger]
                if self._present:
                    self._company_until = self._clock() + _COMPANY_SECONDS

    def _has_company(self, now: float) -> bool:
        return len(self._present) > 1 or now < self._company_until

    def _is_light(self, turn: Turn, now: float) -> bool:
        return turn.burst < LIGHT_SECONDS and not self._has_company(now)

    def _is_owed(self, tenant: _Tenant, now: float) -> bool:
        ahead = (other.due(now) for other in self._present.values() if other.running)
        return self._running < 2 * self._cores and tenant.due(now) < max(ahead, default=0.0)

    def _line_up(self, turn: Turn) -> None:
        tenant = turn.tenant
        if not tenant.line:
            tenant.used = max(tenant.used, self._floor)
        turn.used = max(turn.used, tenant.each - LONE_SLICE_SECONDS)
        place = max(min(turn.place, turn.used), turn.used - _LARGE_CALL_SECONDS)
        heapq.heappush(tenant.line, (place, next(self._order), turn))
        self._waiting += 1

    def _stop(self, turn: Turn, now: float) -> None:
        seconds, tenant = now - turn.since, turn.tenant
        turn.burst += seconds
        if turn.is_loose:
            self._loose -= 1
        else:
            turn.used += seconds
            tenant.used += seconds / tenant.weight
            tenant.each += seconds / (tenant.running + len(tenant.line))
            tenant.running -= 1
            tenant.began = tenant.began - turn.since if tenant.running else 0.0
            self._running -= 1
        turn.may_run, turn.is_loose, turn.since = False, False, now

    def _fill(self, now: float) -> list[Turn]:
        granted, turns = [], self._turns()
        while self._waiting and self._running < turns:
            wanting = (tenant for tenant in self._present.values() if tenant.line)
            granted.append(self._grant(min(wanting, key=lambda tenant: tenant.due(now)), now))
        return granted

    def _turns(self) -> int:
        """The cores, less the share of the tenants for whom a model computes on them instead."""
        guests = models = 0.0
        for ledger, tenant in self._present.items():
            if tenant.running or tenant.line:
                guests += tenant.weight
            elif ledger.local_calls.held:
                models += tenant.weight
        return max(1, int(self._cores * guests / (guests + models))) if models else self._cores

    def _grant(self, tenant: _Tenant, now: float) -> Turn:
        *_, turn = heapq.heappop(tenant.line)
        turn.may_run, turn.since = True, now
        tenant.running += 1
        tenant.began += now
        self._running += 1
        self._waiting -= 1
        self._floor = max(self._floor, tenant.used)
        return turn


def _wake(granted: list[Turn], awake: Turn) -> None:
    for turn in granted:
        if turn is not awake:
            turn.wake()
