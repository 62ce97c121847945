"""Models on this machine: a worker for each directory and settings, within a memory budget."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from wasmllm.backends.backoff import Suspects, backoff
from wasmllm.backends.checks import shutting_down
from wasmllm.backends.prompts import with_settings
from wasmllm.backends.worker import Worker
from wasmllm.calls import Call
from wasmllm.config.models import ModelSettings
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.engine.messages import HEARTBEAT_SECONDS, AdapterSource, DraftSource, Load
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import ModelStatus, Request, Result
from wasmllm.machine import usable_memory
from wasmllm.store.catalog import Catalog, ModelSource

log = logging.getLogger(__name__)

ADAPTER_IDLE_SECONDS = 60.0
DEFAULT_MEMORY_SHARE = 0.8
WORKER_OVERHEAD_BYTES = 64 << 20
_RETRY_SECONDS = 2.0


@dataclass(eq=False)
class _Entry:
    """A model, across the workers that have served it."""

    load: Load
    names: dict[str, None] = field(default_factory=dict)
    worker: Worker | None = None
    expected_bytes: int = 0
    crashes_in_a_row: int = 0
    suspects: Suspects = field(default_factory=Suspects)
    past: ModelStatus = field(default_factory=ModelStatus)

    @property
    def live(self) -> Worker | None:
        return self.worker if self.worker is not None and self.worker.alive else None

    def footprint(self) -> int:
        """Mapped weights are not resident until they have been used."""
        if (worker := self.live) is None:
            return 0
        return worker.memory_bytes if worker.answered else self.expected_bytes

    def status(self) -> ModelStatus:
        past, worker = self.past, self.worker
        if worker is None:
            return replace(past, names=tuple(self.names))
        failed = worker.state in ("crashed", "load-failed")
        status = ModelStatus(state="failed" if failed else "unloaded")
        if worker.alive:
            status = replace(worker.stats, state="ready" if worker.description else "loading")
        return replace(
            status,
            names=tuple(self.names),
            description=worker.description,
            memory_bytes=worker.memory_bytes,
            loads=past.loads + bool(worker.description),
            failures=past.failures + failed,
            cached_tokens=past.cached_tokens + worker.stats.cached_tokens,
            preemptions=past.preemptions + worker.stats.preemptions,
        )

    def start(self, name: str, on_heartbeat: Callable[[], None]) -> Worker:
        """A failed load is tried again at once; a worker that keeps dying waits ever longer.

        If requests may have killed it, the wait is for their tenants alone.
        """
        if (last := self.worker) is not None:
            self.past = self.status()
            self.suspects.note(last.answered, last.suspects)
            before = 0 if last.answered else self.crashes_in_a_row
            by_itself = last.state == "crashed" and not last.suspects
            self.crashes_in_a_row = before + 1 if by_itself else 0
        if delay := backoff(self.crashes_in_a_row):
            log.warning("`%s` keeps failing; restarting it in %g s", name, delay)
        for tenant, seconds in (delays := self.suspects.delays()).items():
            log.warning("`%s` keeps dying under `%s`, which waits %g s", name, tenant, seconds)
        self.worker = Worker(name, self.load, delay, delays, on_heartbeat)
        return self.worker


class LocalBackend:
    """Expects requests that have passed the `Gate`."""

    def __init__(self, config: RuntimeConfig, memory_budget_mib: int | None = None) -> None:
        self._config = config
        self._catalog = Catalog(config)
        self._budget = (memory_budget_mib or 0) << 20 or int(usable_memory() * DEFAULT_MEMORY_SHARE)
        self._lock = threading.Lock()
        self._entries: dict[tuple[ModelSource, ModelSettings], _Entry] = {}
        self._by_name: dict[str, _Entry] = {}
        self._adapters = dict(_adapters(config))
        self._closed = False
        self._tidied_at = 0.0
        for name in preloaded(config):
            try:
                source = self._catalog.locate(name)
                with self._lock:
                    self._worker(name, source, source.weight_bytes())
            except InferenceError as error:
                log.warning("cannot preload `%s`: %s", name, error)

    def submit(self, request: Request[Result]) -> Call[Result]:
        """The call is counted before the lock is let go, so its model cannot be taken for idle."""
        request = with_settings(request, self._config.model(request.model))
        adapter = self._adapters.get(request.model)
        with self._lock:
            if (entry := self._by_name.get(request.model)) and (worker := entry.live):
                return worker.submit(request, adapter)
        source = self._catalog.locate(request.model)
        weight_bytes = source.weight_bytes()
        with self._lock:
            return self._worker(request.model, source, weight_bytes).submit(request, adapter)

    def models(self) -> list[str]:
        return self._catalog.names()

    def status(self) -> list[ModelStatus]:
        with self._lock:
            return [entry.status() for entry in self._entries.values()]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers = [entry.worker for entry in self._entries.values() if entry.worker]
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()

    def _worker(self, name: str, source: ModelSource, weight_bytes: int) -> Worker:
        if self._closed:
            raise shutting_down()
        base = self._config.model(name).base or name
        settings = _worker_settings(self._config.model(base))
        if (entry := self._entries.get((source, settings))) is None:
            weights = {name: table.weight for name, table in self._config.tables.tenants.items()}
            load = Load(source, settings, weights, log.getEffectiveLevel(), self._draft(settings))
            entry = self._entries[source, settings] = _Entry(load)
        entry.names[name] = None
        self._by_name[name] = entry
        if worker := entry.live:
            return worker
        if entry.load.draft:
            weight_bytes += entry.load.draft.source.weight_bytes()
        entry.expected_bytes = weight_bytes + WORKER_OVERHEAD_BYTES
        if not self._make_room(entry.expected_bytes):
            raise InferenceError(
                ErrorKind.OVERLOADED,
                f"busy models leave no memory to load `{name}`; try again soon, or raise "
                "`memory_budget_mib`",
                _RETRY_SECONDS,
            )
        return entry.start(base, self._tidy)

    def _draft(self, settings: ModelSettings) -> DraftSource | None:
        if (name := settings.draft) is None:
            return None
        try:
            return DraftSource(self._catalog.locate(name), self._config.model(name).precision)
        except InferenceError as error:
            log.warning("cannot find a `draft`: %s", error)
            message = "this model's `draft` cannot be found; see the host's log"
            raise InferenceError(ErrorKind.RUNTIME, message) from None

    def _make_room(self, needed: int) -> bool:
        """Unload idle models, least recently used first. A model on its own always fits."""
        sizes = {worker: e.footprint() for e in self._entries.values() if (worker := e.live)}
        idle = sorted((worker for worker in sizes if worker.idle), key=lambda w: w.last_active)
        busy = sum(size for worker, size in sizes.items() if worker not in idle)
        if needed and busy and busy + needed > self._budget:
            return False
        for worker in idle:
            if sum(sizes.values()) + needed <= self._budget or (not needed and len(sizes) == 1):
                break
            worker.unload("to stay within the memory budget")
            del sizes[worker]
        return True

    def _tidy(self) -> None:
        """At each heartbeat: only a live worker can have grown, or been idle for too long."""
        with self._lock:
            if (now := time.monotonic()) - self._tidied_at < HEARTBEAT_SECONDS / 2:
                return
            self._tidied_at = now
            self._make_room(0)
            for entry in self._entries.values():
                worker, limit = entry.live, entry.load.settings.idle_unload_seconds
                if limit and worker and worker.idle and now - worker.last_active > limit:
                    worker.unload(f"after {limit:g} s without a request")


def preloaded(config: RuntimeConfig) -> list[str]:
    return [name for name, m in config.tables.models.items() if m.preload and m.remote is None]


def _adapters(config: RuntimeConfig) -> Iterator[tuple[str, AdapterSource]]:
    for name, table in config.tables.models.items():
        if table.adapter is not None:
            # Links are left as they are, so that turning one to another folder takes effect.
            seconds = table.idle_unload_seconds or ADAPTER_IDLE_SECONDS
            yield name, AdapterSource(name, config.resolve(table.adapter), seconds)


def _worker_settings(settings: ModelSettings) -> ModelSettings:
    """Without what belongs to a name, so that names for the same thing share a worker."""
    return structs.replace(
        settings,
        path=None,
        hub=None,
        prompt_format="raw",
        thinking=None,
        thinking_budget=None,
        template_arguments=None,
        preload=False,
        dtype=settings.precision.dtype,
    )
