"""Weighted fair shares of a model's tokens."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar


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

    def charge(self, tenant: str, tokens: int) -> None:
        self._lead[tenant] = self._lead.get(tenant, 0.0) + tokens / self._weights.get(tenant, 1.0)

    def end_step(self, kept_waiting: Collection[str]) -> None:
        floor = min((self._lead.get(tenant, 0.0) for tenant in kept_waiting), default=float("inf"))
        self._lead = {tenant: lead - floor for tenant, lead in self._lead.items() if lead > floor}
