"""Who waits, and how long, after a model's workers have died."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 30.0
FORGIVEN_AFTER_SECONDS = 300.0
_APART_SECONDS = 1.0


def backoff(deaths: int) -> float:
    """The first is free."""
    doubled = FIRST_BACKOFF_SECONDS * 2.0 ** min(deaths - 2, 16)
    return min(doubled, MAX_BACKOFF_SECONDS) if deaths > 1 else 0.0


@dataclass(frozen=True, slots=True)
class _Record:
    deaths: int = 0
    was_alone: bool = False
    at: float = 0.0


class Suspects:
    """The tenants whose requests a worker had when it died.

    One that was alone there is to blame. One that was in company is cleared by an answer, or when
    another is found alone.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: dict[str, _Record] = {}

    def note(self, answered: Collection[str], present: Collection[str]) -> None:
        """Of a worker that has ended: whom it answered, and whom it served if it died."""
        now, is_alone = self._clock(), len(present) == 1

        def is_cleared(tenant: str) -> bool:
            return tenant in answered or (is_alone and tenant not in present)

        self._records = {
            tenant: record
            for tenant, record in self._records.items()
            if now - record.at < FORGIVEN_AFTER_SECONDS
            and (record.was_alone or not is_cleared(tenant))
        }
        for tenant in present:
            past = self._records.get(tenant, _Record())
            self._records[tenant] = _Record(past.deaths + 1, past.was_alone or is_alone, now)

    def delays(self) -> dict[str, float]:
        """They come back one at a time, so that the next death tells them apart."""
        delays: dict[str, float] = {}
        earliest = 0.0
        for deaths, tenant in sorted((r.deaths, tenant) for tenant, r in self._records.items()):
            if delay := backoff(deaths):
                delays[tenant] = min(max(delay, earliest), MAX_BACKOFF_SECONDS)
                earliest = delays[tenant] + _APART_SECONDS
        return delays
