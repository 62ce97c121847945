"""Charges an instance's own memory to its tenant.

Wasmtime's C API does not tell when a memory grows. But only a guest that runs can grow, and few run
at once, so it is enough to look at each tick and before each wait.
"""

import time
from collections.abc import Callable

from wasmllm.ledger import Account, Charge

_STARTING_SECONDS = 0.05
"""Of a core. A memory cannot be seen until its module has started, and would count in full."""


class Gauge:
    """For the guest's own thread."""

    def __init__(self, account: Account, size: Callable[[], int]) -> None:
        self._charge, self._size = Charge(account), size
        self._spared_until = time.thread_time() + _STARTING_SECONDS

    @property
    def is_starting(self) -> bool:
        return bool(self._spared_until) and time.thread_time() < self._spared_until

    def weigh(self) -> None:
        """Raises `LimitExceeded`."""
        self._spared_until = 0.0
        self._charge.resize(self._size())

    def close(self) -> None:
        self._charge.close()
        self._size = lambda: 0  # Its store has gone.
