"""Threads for preparing requests, shared so that no tenant waits behind another's backlog."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

THREADS_FOR_A_TENANT = 2
_THREADS = 64


class Lanes:
    """A long prompt or a large schema can take a second, before any scheduler has seen it."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS)
        self._lock = threading.Lock()
        self._waiting: defaultdict[str, deque[Callable[[], object]]] = defaultdict(deque)
        self._threads: Counter[str] = Counter()

    def submit(self, tenant: str, task: Callable[[], object]) -> None:
        """The task must not raise."""
        with self._lock:
            self._waiting[tenant].append(task)
            if self._threads[tenant] < THREADS_FOR_A_TENANT:
                self._threads[tenant] += 1
                self._pool.submit(self._drain, tenant)

    def _drain(self, tenant: str) -> None:
        while task := self._next(tenant):
            task()

    def _next(self, tenant: str) -> Callable[[], object] | None:
        with self._lock:
            if self._waiting[tenant]:
                return self._waiting[tenant].popleft()
            self._threads[tenant] -= 1
            if not self._threads[tenant]:
                del self._threads[tenant], self._waiting[tenant]
            return None
