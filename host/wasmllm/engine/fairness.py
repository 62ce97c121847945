"""Weighted fair shares of a model's tokens, and of the time between its steps."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

_GRACE_SECONDS = 0.01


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

    def divide(self, amount: float, tenants: Collection[str]) -> dict[str, float]:
        weights = {tenant: self._weights.get(tenant, 1.0) for tenant in tenants}
        total = sum(weights.values())
        return {tenant: amount * weight / total for tenant, weight in weights.items()}

    def charge(self, tenant: str, tokens: int) -> None:
        self._lead[tenant] = self._lead.get(tenant, 0.0) + tokens / self._weights.get(tenant, 1.0)

    def end_step(self, kept_waiting: Collection[str]) -> None:
        floor = min((self._lead.get(tenant, 0.0) for tenant in kept_waiting), default=float("inf"))
        self._lead = {tenant: lead - floor for tenant, lead in self._lead.items() if lead > floor}


class Overtime:
    """The loop's time on a tenant's own masks, stops and text, which its whole batch waits for.

    A tenant whose work takes more than its share of the loop sits out steps until it is even.
    """

    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._owed: dict[str, float] = {}

    def charge(self, tenant: str, seconds: float) -> None:
        self._owed[tenant] = self._owed.get(tenant, 0.0) + seconds

    def end_step(self, seconds: float, tenants: Collection[str]) -> None:
        """The step's time is shared among the tenants that had work. Nobody saves up credit."""
        paid = self._shares.divide(seconds, tenants)
        # A debt outlives its requests, or many short ones would never pay.
        left = {tenant: owed - paid.get(tenant, 0.0) for tenant, owed in self._owed.items()}
        self._owed = {tenant: owed for tenant, owed in left.items() if owed > 0}

    def resting(self, tenants: Collection[str]) -> set[str]:
        """Never all of them."""
        owing = {tenant for tenant in tenants if self._owed.get(tenant, 0.0) > _GRACE_SECONDS}
        if owing and len(owing) == len(tenants):
            owing.remove(min(owing, key=self._owed.__getitem__))
        return owing
