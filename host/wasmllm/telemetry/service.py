"""The back end of a long-running host, with everything that watches it."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.types import ASGIApp

from wasmllm import listening
from wasmllm.backends import open_backend
from wasmllm.calls import Backend
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.ledger import Ledgers
from wasmllm.telemetry.admin import Admin
from wasmllm.telemetry.metrics import Metrics
from wasmllm.telemetry.observed import CallWatcher, Recorder

if TYPE_CHECKING:
    from wasmllm.telemetry.tracing import Tracing

log = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@dataclass(frozen=True)
class Service:
    backend: Backend
    ledgers: Ledgers
    admin: Admin
    admin_site: Mapping[socket.socket, ASGIApp]
    """For `listening.serve`; empty without an admin address."""
    tracing: "Tracing | None"

    @contextmanager
    def observe_request(self, visit: listening.Visit) -> Iterator[None]:
        span = self.tracing.watch_request(visit) if self.tracing else nullcontext()
        with span, self.admin.metrics.watch_request(visit):
            yield

    def observe_guest(self, name: str) -> AbstractContextManager[object]:
        return self.tracing.watch_guest(name) if self.tracing else nullcontext()


@contextmanager
def open_service(
    config: RuntimeConfig, admin_address: str | None, *, granted_names: bool = False
) -> Iterator[Service]:
    """`granted_names` says that callers are held to lists of models that the operator installed."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(listening.listen(admin_address))] if admin_address else []
        tracing = None
        if any(map(os.environ.get, _ENDPOINTS)):
            from wasmllm.telemetry.tracing import Tracing

            tracing = stack.enter_context(closing(Tracing()))
        backend = open_backend(config, tracing.headers if tracing else dict)
        stack.callback(backend.close)
        metrics = Metrics(backend.status)
        recorders: list[Recorder] = [metrics.watch_call]
        recorders += [tracing.watch_call] if tracing else []
        backend.watcher = CallWatcher(recorders, None if granted_names else backend.models)
        preloaded = [name for name, model in config.tables.models.items() if model.preload]
        admin = Admin(backend, metrics, preloaded)
        for listener in listeners:
            log.info("Metrics, health and status at %s", listening.url_of(listener))
        yield Service(backend, backend.ledgers, admin, dict.fromkeys(listeners, admin), tracing)
