"""The operator's routes: health, readiness, metrics and status."""

import importlib.metadata
import time
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import psutil
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from wasmllm.calls import Backend
from wasmllm.telemetry.metrics import Metrics

PROBES = ("/health", "/ready")
REPORTS = ("/metrics", "/status")
"""These name the tenants and the models."""


@dataclass(frozen=True)
class Admin:
    """An ASGI app."""

    backend: Backend
    metrics: Metrics
    preloaded: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        if scope["method"] not in ("GET", "HEAD"):
            response = PlainTextResponse("Use GET.\n", 405, {"allow": "GET, HEAD"})
        else:
            response = await run_in_threadpool(self._respond, scope["path"])
        await response(scope, receive, send)

    def _respond(self, path: str) -> Response:
        match path:
            case "/ready" if not self._is_ready():
                return PlainTextResponse("A model with `preload` has not loaded.\n", 503)
            case "/health" | "/ready":
                return PlainTextResponse("OK")
            case "/metrics":
                text = generate_latest(self.metrics.registry)
                return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})
            case "/status":
                return Response(msgspec.json.encode(self._status()), media_type="application/json")
        return PlainTextResponse(f"The routes here are {', '.join(PROBES + REPORTS)}.\n", 404)

    def _is_ready(self) -> bool:
        """Loaded once is enough: only a request restarts a worker, so requests must keep coming."""
        loaded = (s for s in self.backend.status() if s.loads or s.state == "remote")
        return {name for status in loaded for name in status.names}.issuperset(self.preloaded)

    def _status(self) -> dict[str, object]:
        process = psutil.Process()
        return {
            "version": importlib.metadata.version("wasmllm"),
            "uptime_seconds": round(time.time() - process.create_time()),
            "memory_bytes": process.memory_info().rss,
            "models": self.backend.status(),
            "tenants": self.metrics.by_tenant(),
        }
