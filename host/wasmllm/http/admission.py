"""Shares the guest threads between apps."""

import asyncio
from collections import Counter
from collections.abc import Hashable

from wasmllm.errors import ConfigError
from wasmllm.waking import Signal

_PATIENCE_SECONDS = 0.1
"""A client can be back with its next request before its last guest has been cleared away."""


class Admission:
    """Half of the places are split evenly and kept for their apps; the rest go to whoever asks."""

    def __init__(self, places: int, apps: int) -> None:
        if places < apps:
            raise ConfigError(
                f"`limits.max_concurrent_requests` ({places}) is too few for {apps} apps; raise it"
            )
        self._reserved = max(1, places // (2 * max(1, apps)))
        self._common = places - apps * self._reserved
        self._taken: Counter[Hashable] = Counter()
        self._freed = Signal()

    def in_flight(self, app: Hashable) -> int:
        return self._taken[app]

    async def enter(self, app: Hashable) -> bool:
        if not self._has_room(app):
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._freed.until(lambda: self._has_room(app))
            except TimeoutError:
                return False
        self._common -= self._taken[app] >= self._reserved
        self._taken[app] += 1
        return True

    def leave(self, app: Hashable) -> None:
        self._taken[app] -= 1
        self._common += self._taken[app] >= self._reserved
        self._freed.notify()

    def _has_room(self, app: Hashable) -> bool:
        return self._taken[app] < self._reserved or self._common > 0
