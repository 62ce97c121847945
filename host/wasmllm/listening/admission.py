"""Shares the places for requests in flight between tenants."""

from collections import Counter

import anyio

from wasmllm.ledger import Places
from wasmllm.waking import Signal

_PATIENCE_SECONDS = 0.1
"""A client can be back with its next request before its last one has been cleared away."""


class Admission:
    """Half of the places are split evenly and kept for their tenants; the rest go to any."""

    def __init__(self, places: int, tenants: int) -> None:
        self._total = places
        self._places = Places(self._admits)
        self._freed = Signal()
        self.share_among(tenants)

    def share_among(self, tenants: int) -> None:
        """At any time. Requests in flight keep their places."""
        self._reserved = max(1, self._total // (2 * max(1, tenants)))
        self._common = self._total - tenants * self._reserved

    async def enter(self, tenant: str) -> bool:
        """Whoever gets a place must `leave`."""
        if self._places.take(tenant):
            return True
        with anyio.move_on_after(_PATIENCE_SECONDS):
            await self._freed.until(lambda: self._admits(self._places.held, tenant))
        return self._places.take(tenant)

    def leave(self, tenant: str) -> None:
        self._places.give_back(tenant)
        self._freed.notify()

    def _admits(self, held: Counter[str], tenant: str) -> bool:
        if held[tenant] < self._reserved:
            return held.total() < self._total
        borrowed = sum(max(0, count - self._reserved) for count in held.values())
        return borrowed < self._common and held.total() < self._total
