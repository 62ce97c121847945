"""Which adapters are in memory. Each loads on first use, beside the loop and within a budget."""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from wasmllm.engine.messages import AdapterSource
from wasmllm.errors import ErrorKind, InferenceError, ModelError, unexpected
from wasmllm.runners.protocol import Adapters
from wasmllm.store.adapter import Adapter, adapter_version, read_adapter
from wasmllm.store.directory import ModelDirectory

log = logging.getLogger(__name__)

MAX_IDLE = 32
"""Adapters that are kept though no request uses them: enough for a full step of different ones."""

Settled = tuple[int, InferenceError | None]


@dataclass(frozen=True)
class Wanted:
    """An adapter's files as a request found them."""

    source: AdapterSource
    adapter: Adapter
    size: int

    @property
    def version(self) -> str:
        return self.adapter.version


@dataclass(eq=False)
class _Resident:
    wanted: Wanted
    loading: Future[None] | None
    holders: set[int] = field(default_factory=set)
    expiry: float = math.inf


class AdapterCache:
    """`find` runs on any thread; all the rest runs on the loop's, and never waits."""

    def __init__(
        self, runner: Adapters, base: ModelDirectory, budget: int, wake: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._base = base
        self._budget = budget
        self._wake = wake
        # One at a time, so that loading takes one core at most, and little passing memory.
        self._loader = ThreadPoolExecutor(1)
        self._residents: dict[str, _Resident] = {}
        self._waiting: dict[int, tuple[str, Wanted]] = {}
        self._held: dict[int, tuple[str, _Resident]] = {}
        self._changed = False
        self._expiry = math.inf

    @property
    def due(self) -> float:
        """When `advance` next has something to do, on the monotonic clock."""
        return 0 if self._changed else self._expiry

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(resident.wanted.source.name for resident in self._residents.values())

    @property
    def size(self) -> int:
        return sum(resident.wanted.size for resident in self._residents.values())

    def known(self, source: AdapterSource) -> Wanted | None:
        """If these very files are in memory. It reads none of them, so the loop may ask."""
        with contextlib.suppress(ModelError):
            if resident := self._residents.get(adapter_version(source.path)):
                return replace(resident.wanted, source=source)
        return None

    def find(self, source: AdapterSource) -> Wanted:
        if wanted := self.known(source):
            return wanted
        try:
            adapter = read_adapter(source.path, self._base)
            return Wanted(source, adapter, self._runner.size(adapter))
        except ModelError as error:
            raise _cannot_load(source, error) from None

    def acquire(self, number: int, tenant: str, wanted: Wanted) -> None:
        """`advance` will say when the request may run."""
        self._waiting[number], self._changed = (tenant, wanted), True

    def release(self, number: int) -> None:
        """The request has ended, wherever it was."""
        if self._waiting.pop(number, None):
            self._changed = True
        elif held := self._held.pop(number, None):
            resident, self._changed = held[1], True
            resident.holders.remove(number)
            resident.expiry = time.monotonic() + resident.wanted.source.idle_seconds

    def advance(self) -> list[Settled]:
        """The requests whose wait is over, each with its adapter's fault if it has one."""
        if time.monotonic() < self.due:
            return []
        self._changed = False
        settled = self._finish_loading()
        draining = self._start_loading()
        for number, (_, wanted) in list(self._waiting.items()):
            resident = self._residents.get(wanted.version)
            if resident and not resident.loading and resident not in draining:
                settled.append(self._grant(number, resident))
        self._drop_idle()
        return settled

    def _grant(self, number: int, resident: _Resident) -> Settled:
        tenant, _ = self._waiting.pop(number)
        self._held[number] = tenant, resident
        resident.holders.add(number)
        return number, None

    def _finish_loading(self) -> list[Settled]:
        """Those who waited get it at once, before it can be taken for idle."""
        resident = self._arriving
        if resident is None or resident.loading is None or not resident.loading.done():
            return []
        error, resident.loading = resident.loading.exception(), None
        version = resident.wanted.version
        numbers = [n for n, (_, wanted) in self._waiting.items() if wanted.version == version]
        if error is None:
            resident.expiry = time.monotonic() + resident.wanted.source.idle_seconds
            return [self._grant(number, resident) for number in numbers]
        self._drop(resident)
        fault = error if isinstance(error, ModelError) else unexpected(error, log)
        return [(n, _cannot_load(self._waiting.pop(n)[1].source, fault)) for n in numbers]

    def _start_loading(self) -> list[_Resident]:
        """If there is no room: the adapters that take no more requests, so that there will be."""
        missing = [(t, w) for t, w in self._waiting.values() if w.version not in self._residents]
        if not missing or self._arriving:
            return []
        held: Counter[str] = Counter()
        for tenant, resident in set(self._held.values()):
            held[tenant] += resident.wanted.size
        _, wanted = min(missing, key=lambda item: held[item[0]])
        victims = self._victims(wanted.size, held)
        if any(resident.holders for resident in victims):
            return victims
        for resident in victims:
            self._drop(resident)
        loading = self._loader.submit(self._load, wanted)
        self._residents[wanted.version] = _Resident(wanted, loading)
        loading.add_done_callback(self._announce)
        return []

    def _victims(self, needed: int, held: Counter[str]) -> list[_Resident]:
        """Idle ones, then those of the tenants that hold most. An adapter alone always fits."""
        shares = {resident: held[tenant] for tenant, resident in self._held.values()}
        in_use = (resident for resident in self._residents.values() if resident.holders)
        excess, victims = self.size + needed - self._budget, []
        for resident in [*self._idle(), *sorted(in_use, key=lambda each: -shares[each])]:
            if excess > 0:
                victims.append(resident)
                excess -= resident.wanted.size
        return victims

    @property
    def _arriving(self) -> _Resident | None:
        return next((resident for resident in self._residents.values() if resident.loading), None)

    def _load(self, wanted: Wanted) -> None:
        began = time.monotonic()
        self._runner.load(wanted.adapter)
        if adapter_version(wanted.source.path) != wanted.version:
            raise ModelError(f"{wanted.source.path} changed while it was being read; try again")
        log.debug("loaded `%s` in %.2f s", wanted.source.name, time.monotonic() - began)

    def _announce(self, _: object) -> None:
        self._changed = True
        self._wake()

    def _idle(self) -> list[_Resident]:
        """Those that would expire first come first."""
        idle = (r for r in self._residents.values() if not (r.holders or r.loading))
        return sorted(idle, key=lambda resident: resident.expiry)

    def _drop_idle(self) -> None:
        idle, now = self._idle(), time.monotonic()
        while idle and (idle[0].expiry <= now or len(idle) > MAX_IDLE):
            self._drop(idle.pop(0))
        self._expiry = idle[0].expiry if idle else math.inf

    def _drop(self, resident: _Resident) -> None:
        del self._residents[resident.wanted.version]
        self._runner.drop(resident.wanted.version)


def _cannot_load(source: AdapterSource, error: BaseException) -> InferenceError:
    return InferenceError(ErrorKind.RUNTIME, f"cannot load `{source.name}`: {error}")
