"""Weighted fair shares of a model's tokens, and of the time between its steps."""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

_GRACE_SECONDS = 0.01
_DEAR_SECONDS = 0.004
"""For one job in one step. An ordinary mask or pick takes a small part of it."""
_DEAR_STEP_SECONDS = 0.02
_ALONE_AFTER_SECONDS = 10.0
_FEWEST_SPARE_ROWS = 4
_MOST_SPARE_ROWS = 4096
_NEWCOMER_ROWS = 64
"""A tenant that has been away has a short prompt read in one step."""
_REMEMBERED_STEPS, _REMEMBERED_SECONDS = 16, 0.5
"""At least both, so that a tenant's next request does not find a long step under way."""


class _Owned(Protocol):
    @property
    def tenant(self) -> str: ...


Item = TypeVar("Item", bound=_Owned)


class FairShares:
    """Serves next whichever tenant has had the fewest tokens for its weight.

    Only a lead over tenants that were kept waiting is remembered. So nobody pays for capacity that
    no one else wanted, and nobody saves up credit by being away.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._lead: dict[str, float] = {}

    def in_turn(self, work: Iterable[Item]) -> Iterator[Item]:
        """Each tenant's work in its own order, interleaved by the charges made meanwhile."""
        queues: dict[str, deque[Item]] = {}
        for item in work:
            queues.setdefault(item.tenant, deque()).append(item)
        while queues:
            tenant = min(queues, key=lambda name: (self._lead.get(name, 0.0), len(queues[name])))
            yield queues[tenant].popleft()
            if not queues[tenant]:
                del queues[tenant]

    def weight(self, tenant: str) -> float:
        return self._weights.get(tenant, 1.0)

    def divide(self, amount: float, tenants: Collection[str]) -> dict[str, float]:
        weights = {tenant: self.weight(tenant) for tenant in tenants}
        total = sum(weights.values())
        return {tenant: amount * weight / total for tenant, weight in weights.items()}

    def charge(self, tenant: str, tokens: int) -> None:
        self._lead[tenant] = self._lead.get(tenant, 0.0) + tokens / self.weight(tenant)

    def end_step(self, kept_waiting: Collection[str]) -> None:
        floor = min((self._lead.get(tenant, 0.0) for tenant in kept_waiting), default=float("inf"))
        self._lead = {tenant: lead - floor for tenant, lead in self._lead.items() if lead > floor}


class StepSizes:
    """Keeps a step short for the tenant that asks least of it, who waits for all of its rows.

    For its weight, another may have as many rows as that one, and some to spare. A small step
    mostly waits for memory, so the spare rows are those that are found to double its time.
    """

    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._recent: dict[str, tuple[int, float]] = {}
        """For each tenant, the rows that it last wanted, and when."""
        self._now = 0.0
        self._spare = _FEWEST_SPARE_ROWS
        self._quickest = math.inf
        self._is_trying_spare = False

    def limits(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """Once a step. The rows of those tenants that may not have all that they want."""
        since = self._now - _REMEMBERED_SECONDS
        recent = {tenant: last for tenant, last in self._recent.items() if last[1] >= since}
        self._recent = recent | {tenant: (rows, self._now) for tenant, rows in wanted.items()}
        self._is_trying_spare = False
        if len(self._recent) < 2:
            return {}
        weight = self._shares.weight
        level = min(rows / weight(name) for name, (rows, _) in self._recent.items())
        allowed = {tenant: round(level * weight(tenant)) + self._spare for tenant in wanted}
        for tenant in wanted.keys() - recent.keys():
            if wanted[tenant] <= _NEWCOMER_ROWS:
                del allowed[tenant]
        limits = {tenant: rows for tenant, rows in allowed.items() if rows < wanted[tenant]}
        self._is_trying_spare = bool(limits)
        return limits

    def end_step(self, seconds: float) -> None:
        """Of a step that ran something."""
        self._now += min(seconds, _REMEMBERED_SECONDS / _REMEMBERED_STEPS)
        self._quickest = min(self._quickest, seconds)
        if self._is_trying_spare:
            is_long = seconds > 2 * self._quickest
            spare = self._spare * 3 // 4 if is_long else self._spare * 9 // 8 + 1
            self._spare = min(max(_FEWEST_SPARE_ROWS, spare), _MOST_SPARE_ROWS)


class Overtime:
    """The loop's time on a tenant's own masks, stops and picks, which its whole batch waits for.

    A tenant whose work takes more than half its share of the loop sits out steps until it is even.
    One whose jobs are dear runs few at a time, so that no step is long.
    """

    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._owed: dict[str, float] = {}
        self._charged: dict[str, float] = {}
        self._job_seconds: dict[str, float] = {}
        self._alone_seconds = math.inf

    def charge(self, tenant: str, seconds: float) -> None:
        self._charged[tenant] = self._charged.get(tenant, 0.0) + seconds

    def end_step(self, seconds: float, tenants: Collection[str], batch: Iterable[_Owned]) -> None:
        """The step's time is shared among the tenants that had work. Nobody saves up credit."""
        charged, self._charged = self._charged, {}
        self._alone_seconds = self._alone_seconds + seconds if len(tenants) == 1 else 0.0
        if self._alone_seconds > _ALONE_AFTER_SECONDS:
            return
        for tenant, jobs in Counter(job.tenant for job in batch).items():
            self._job_seconds[tenant] = charged.get(tenant, 0.0) / jobs
        # The other half is for rows in the forward passes, which are not charged.
        allowance = seconds / 2 if len(tenants) > 1 else seconds
        parts = self._shares.divide(1, tenants)
        # A debt outlives its requests, or many short ones would never pay.
        for tenant, part in parts.items():
            owed = self._owed.get(tenant, 0.0) + charged.get(tenant, 0.0) - allowance * part
            self._owed[tenant] = max(0.0, owed)
        if len(tenants) > 1:
            # What all owe, for their weights, is owed to nobody.
            common = min(self._owed[tenant] / part for tenant, part in parts.items())
            for tenant, part in parts.items():
                self._owed[tenant] -= common * part

    def rations(self, tenants: Collection[str]) -> dict[str, int]:
        """For those that are held back, how many jobs they may run next. Never none for all."""
        if self._alone_seconds > _ALONE_AFTER_SECONDS:
            return {}
        rations = {
            tenant: max(1, int(_DEAR_STEP_SECONDS / seconds))
            for tenant in tenants
            if (seconds := self._job_seconds.get(tenant, 0.0)) > _DEAR_SECONDS
        }
        owing = {tenant for tenant in tenants if self._owed.get(tenant, 0.0) > _GRACE_SECONDS}
        if owing and len(owing) == len(tenants):
            owing.remove(min(owing, key=lambda x: self._owed[x] / self._shares.weight(x)))
        return rations | dict.fromkeys(owing, 0)
