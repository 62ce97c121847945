"""Threads for preparing requests, shared so that no tenant waits behind another's backlog."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

THREADS_FOR_A_TENANT = 2
_THREADS = 64


class Lanes:
    """A long prompt or a large schema can take a second, before any scheduler has seen it."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS)
        self._lock = threading.Lock()
        self._waiting: defaultdict[str, dict[Callable[[], object], None]] = defaultdict(dict)
        self._threads: Counter[str] = Counter()

    def submit(self, tenant: str, task: Callable[[], object]) -> None:
        """The task must not raise."""
        with self._lock:
            self._waiting[tenant][task] = None
            if self._threads[tenant] < THREADS_FOR_A_TENANT:
                self._threads[tenant] += 1
                self._pool.submit(self._drain, tenant)

    def withdraw(self, tenant: str, task: Callable[[], object]) -> None:
        """Forget a task, unless it has begun."""
        with self._lock:
            self._waiting.get(tenant, {}).pop(task, None)

    def _drain(self, tenant: str) -> None:
        while task := self._next(tenant):
            task()

    def _next(self, tenant: str) -> Callable[[], object] | None:
        with self._lock:
            if task := next(iter(self._waiting[tenant]), None):
                del self._waiting[tenant][task]
                return task
            self._threads[tenant] -= 1
            if not self._threads[tenant]:
                del self._threads[tenant], self._waiting[tenant]
            return None
