"""One component's instances that wait for another request."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from wasmllm.sandbox import Guest, Instance, Spares

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_WAITING = 8


class Reuse:
    """An instance keeps its `Guest` for life, as the handles that it may keep refer to that."""

    def __init__(self, spares: Spares) -> None:
        self.spares = spares
        self._kept: dict[Guest, tuple[Instance, ExitStack]] = {}
        self._free: list[Guest] = []

    def take(self) -> Guest | None:
        """On the event loop, as is `give_back`."""
        return self._free.pop() if self._free else None

    def give_back(self, guest: Guest) -> None:
        """Its call has ended, and nothing of its request can cancel it any more."""
        if guest.is_waiting and guest in self._kept:
            self._free.append(guest)

    def run(self, guest: Guest, first: Callable[[], object], work: Callable[[Instance], T]) -> T:
        """On its instance, or a fresh one. Both are freed, unless `work` left the guest waiting."""
        instance, stack = self._kept.pop(guest, None) or (None, ExitStack())
        with stack:
            if instance is None:
                stack.callback(guest.close)
            first()
            instance = instance or stack.enter_context(self.spares.instantiate(guest))
            result = work(instance)
            # Nothing frees one that waits, so they must not fill `limits.app_memory_mib`.
            has_room = guest.ledger.memory.spare >= guest.ledger.memory.held
            if guest.is_waiting and has_room and len(self._kept) < MAX_WAITING:
                self._kept[guest] = instance, stack.pop_all()
            elif guest.is_waiting:
                logger.debug("%s is not reused, since there is no room for it", guest.name)
            return result

    def close(self) -> None:
        """No instance may be running."""
        self._free.clear()
        while self._kept:
            self._kept.popitem()[1][1].close()
