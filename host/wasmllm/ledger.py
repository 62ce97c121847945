"""What each tenant holds of the host, and the limits on it. Any thread may use all of it."""

import functools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from wasmllm.config.runtime import RuntimeConfig
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ErrorKind, InferenceError, LimitExceeded

RETRY_SECONDS = 1.0
"""When to come back, for a caller that found every place taken."""

Holder = TypeVar("Holder")


class Account:
    """How much of one thing is held. What it holds also counts in the account it is `within`."""

    def __init__(
        self,
        limit: float = math.inf,
        refusal: Callable[[], Exception] = OverflowError,
        within: "Account | None" = None,
    ) -> None:
        self.held = self.peak = 0
        self._limit = limit
        self._refusal = refusal
        self._within = within
        # The collector may close a charge on a thread that holds the lock.
        self._lock: threading.RLock = within._lock if within else threading.RLock()

    @property
    def is_limited(self) -> bool:
        return self._limit < math.inf

    @property
    def spare(self) -> float:
        """How much more it would take."""
        return min(self._limit - self.held, self._within.spare if self._within else math.inf)

    def add(self, amount: int) -> None:
        with self._lock:
            if amount > 0 and self.held + amount > self._limit:
                raise self._refusal()
            if self._within:
                self._within.add(amount)
            self.held += amount
            if self.held > self.peak:
                self.peak = self.held


class Charge:
    """Counts in an account until it is closed or collected, as some values have no one owner."""

    __slots__ = ("_account", "size")

    def __init__(self, account: Account, size: int = 0) -> None:
        self._account = account
        self.size = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        if size != self.size:
            self._account.add(size - self.size)
            self.size = size

    def close(self) -> None:
        self.resize(0)

    __del__ = close


class Places(Generic[Holder]):
    """Room for requests that tenants share. `admits` sees what each holds, and who is asking."""

    def __init__(self, admits: Callable[[Counter[Holder], Holder], bool]) -> None:
        self.held: Counter[Holder] = Counter()
        self._admits = admits
        self._lock = threading.Lock()

    def take(self, holder: Holder) -> bool:
        with self._lock:
            if admitted := self._admits(self.held, holder):
                self.held[holder] += 1
            return admitted

    def give_back(self, holder: Holder) -> None:
        with self._lock:
            self.held[holder] -= 1
            if not self.held[holder]:
                del self.held[holder]


@dataclass(frozen=True)
class Reservation:
    tokens: int
    place: Charge


class Ledger:
    """One tenant's accounts. Its tokens are a bucket of a minute's worth, which refills evenly."""

    def __init__(
        self,
        tenant: str,
        settings: TenantSettings,
        clock: Callable[[], float] = time.monotonic,
        memory_mib: int | None = None,
    ) -> None:
        self.tenant, self.weight = tenant, settings.weight
        self.tokens_per_minute = settings.tokens_per_minute
        places, contexts = settings.max_concurrent_requests, settings.max_contexts
        self.memory = Account(
            memory_mib << 20 if memory_mib else math.inf,
            lambda: LimitExceeded(
                f"the guests of {tenant} would hold over {memory_mib} MiB together; run fewer at "
                "once, or raise `limits.app_memory_mib`"
            ),
        )
        self.local_calls = Account()
        """Those to models that may run on the same cores as guests."""
        self.contexts = Account(
            contexts,
            lambda: InferenceError(
                ErrorKind.QUOTA,
                f"{tenant} already holds {contexts} contexts, which is its limit; drop some, or "
                f"raise `max_contexts` under `[tenants.{tenant}]`",
            ),
        )
        self._calls = Account(
            places or math.inf,
            lambda: InferenceError(
                ErrorKind.QUOTA,
                f"`{tenant}` already has {places} requests running, which is its "
                "`max_concurrent_requests`; wait for one to end",
                RETRY_SECONDS,
            ),
        )
        self._clock = clock
        self._lock = threading.Lock()
        self._level = float(self.tokens_per_minute or 0)
        self._filled_at = clock()

    def reserve(self, tokens: int, at_least: int | None = None) -> Reservation:
        """Take a place and `tokens`, or as many as are left if that is `at_least` as many."""
        with self._lock:
            place = Charge(self._calls, 1)
            if rate := self.tokens_per_minute:
                self._refill(rate, 0)
                needed = tokens if at_least is None else at_least
                if needed and needed > self._level:
                    place.close()
                    raise self._shortfall(needed, rate)
                tokens = max(0, min(tokens, int(self._level)))
                self._level -= tokens
            return Reservation(tokens, place)

    def settle(self, reservation: Reservation, used: int) -> None:
        """Free the place and correct the charge. Only the first call for a reservation counts."""
        with self._lock:
            if reservation.place.size and (rate := self.tokens_per_minute):
                self._refill(rate, reservation.tokens - used)
            reservation.place.close()

    def _refill(self, rate: int, refund: int) -> None:
        now = self._clock()
        level = min(rate, self._level + (now - self._filled_at) * rate / 60)
        self._level, self._filled_at = min(rate, level + refund), now

    def _shortfall(self, tokens: int, rate: int) -> InferenceError:
        if tokens > rate:
            return InferenceError(
                ErrorKind.QUOTA,
                f"this request may use {tokens} tokens, and `{self.tenant}` has "
                f"`tokens_per_minute = {rate}`; shorten it or lower max-tokens",
            )
        wait = (tokens - self._level) * 60 / rate
        return InferenceError(
            ErrorKind.QUOTA,
            f"`{self.tenant}` has used up its `tokens_per_minute = {rate}`; try again in "
            f"{wait:.1f} s",
            wait,
        )


class Ledgers:
    """One for each tenant. That of a tenant with no table lasts only while it is in use."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._lock = threading.Lock()
        self._open = functools.partial(Ledger, memory_mib=config.tables.limits.app_memory_mib)
        self._kept = {name: self._open(name, x) for name, x in config.tables.tenants.items()}
        self._all = WeakValueDictionary(self._kept)

    def __getitem__(self, tenant: str) -> Ledger:
        with self._lock:
            if (ledger := self._all.get(tenant)) is None:
                ledger = self._all[tenant] = self._open(tenant, TenantSettings())
            return ledger
