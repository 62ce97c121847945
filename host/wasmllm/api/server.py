"""The ASGI app: who is asking, whether there is room, and a route's answer on the wire."""

import asyncio
import contextvars
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wasmllm.api import completions, retrieval, spin
from wasmllm.api.caller import Caller, Events, Json, Route
from wasmllm.api.errors import ApiError
from wasmllm.api.keys import Keys, Tenant
from wasmllm.config.limits import Limits
from wasmllm.inference import Deadline
from wasmllm.listening import Admission, Visit
from wasmllm.listening.connection import Connection
from wasmllm.telemetry import Service
from wasmllm.telemetry.admin import PROBES, REPORTS

T = TypeVar("T")

MAX_BODY_MIB = 32
"""Room for the largest image. A body is parsed whole, which holds up every other request."""

_ONE_MODEL = "/v1/models/{model}"
_ROUTES: Mapping[str, tuple[str, Route]] = {
    "/v1/models": ("GET", retrieval.models),
    _ONE_MODEL: ("GET", retrieval.model),
    "/v1/completions": ("POST", completions.complete),
    "/v1/chat/completions": ("POST", completions.chat),
    "/v1/embeddings": ("POST", retrieval.embeddings),
    "/v1/rerank": ("POST", retrieval.rerank),
    "/infer": ("POST", spin.infer),
    "/embed": ("POST", spin.embed),
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_GRACE_SECONDS = 2.0
"""Lets a route report its own time-out, before a client that stalls is cut off."""


class ModelServer:
    def __init__(self, service: Service, keys: Keys, limits: Limits) -> None:
        self._service = service
        self._keys = keys
        self._limits = limits
        places = max(limits.max_concurrent_requests, keys.tenant_count)
        self._admission = Admission(places, keys.tenant_count)
        self._threads = ThreadPoolExecutor(places, "wasmllm-api")

    def close(self) -> None:
        self._threads.shutdown()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            tenant = None if path in PROBES else self._keys.identify(dict(scope["headers"]))
            if tenant is None or (path in REPORTS and tenant.is_admin):
                await self._service.admin(scope, receive, send)
                return
            pattern, route = _find(scope["method"], path)
        except ApiError as error:
            await _json(error.body, error.status, error.headers)(scope, receive, send)
            return
        visit = Visit(tenant.name, pattern, scope["method"], scope["headers"])
        with self._service.observe_request(visit):
            exchange = _Exchange(visit, self._threads, scope, receive, send)
            if not await self._admission.enter(tenant.name):
                message = "too many requests are in flight (`max_concurrent_requests`); try again"
                await exchange.fail(
                    ApiError(503, "overloaded", message, None, {"retry-after": "1"})
                )
                return
            try:
                await self._answer(exchange, route, tenant, path)
            finally:
                self._admission.leave(tenant.name)

    async def _answer(self, exchange: "_Exchange", route: Route, tenant: Tenant, path: str) -> None:
        seconds = self._limits.request_timeout_seconds
        deadline = Deadline(seconds)
        try:
            async with asyncio.timeout(seconds + _GRACE_SECONDS):
                body = await exchange.read_body(min(self._limits.request_body_mib, MAX_BODY_MIB))
                await exchange.run(
                    route, Caller(self._service.backend, tenant, deadline, path, body)
                )
        except TimeoutError:
            message = f"the request took over {seconds:g} s (`request_timeout_seconds`)"
            await exchange.fail(ApiError(408, "timeout", message))
        except asyncio.CancelledError:
            message = "the server is stopping; try another"
            await exchange.fail(ApiError(503, "overloaded", message))
        except Exception as error:
            await exchange.fail(ApiError.of(error))


class _Exchange:
    """One request. It uses one thread at a time, and none while it waits for its client."""

    def __init__(
        self, visit: Visit, threads: Executor, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._visit = visit
        self._threads = threads
        self._scope, self._receive, self._send = scope, receive, send
        self._connection = Connection.of(scope)
        self._context = contextvars.copy_context()
        self._step: Future[Any] | None = None

    async def read_body(self, limit_mib: int) -> bytes:
        too_large = ApiError(
            413, "request_too_large", f"the body is over {limit_mib} MiB; split it"
        )
        announced = dict(self._visit.headers).get(b"content-length", b"").lstrip(b"0")
        if int(announced or 0) > limit_mib << 20:
            raise too_large
        body = bytearray()
        while (message := await self._receive())["type"] == "http.request":
            body += message["body"]
            if len(body) > limit_mib << 20:
                raise too_large
            if not message["more_body"]:
                return bytes(body)
        raise ApiError(400, "invalid_json", "the body is incomplete")

    async def run(self, route: Route, caller: Caller) -> None:
        self._connection.on_lost = caller.deadline.expire
        if self._connection.lost:
            caller.deadline.expire()
        answer = None
        try:
            answer = await self._off_the_loop(route, caller)
            if isinstance(answer, dict):
                self._visit.status = 200
                await _json(answer)(self._scope, self._receive, self._send)
            else:
                await self._stream(answer)
        finally:
            caller.deadline.expire()
            if self._step is not None and not self._step.done():
                await asyncio.gather(asyncio.wrap_future(self._step), return_exceptions=True)
            if answer is not None and not isinstance(answer, dict):
                self._context.run(answer.close)

    async def fail(self, error: ApiError) -> None:
        visit = self._visit
        if self._connection.lost:
            visit.outcome = "abandoned"
            return
        visit.outcome = "failed" if error.status == 500 else "refused"
        visit.outcome = "timed-out" if error.code == "timeout" else visit.outcome
        if visit.status is None:
            visit.status = error.status
            response = _json(error.body, error.status, error.headers)
            await response(self._scope, self._receive, self._send)
            return
        try:
            async with asyncio.timeout(_GRACE_SECONDS):
                await self._send({"type": "http.response.body", "body": _event(error.body)})
        except TimeoutError:
            self._connection.cut()

    async def _stream(self, events: Events) -> None:
        """The head waits for the first event, so that a refusal still gets its own status."""
        while (event := await self._off_the_loop(next, events, None)) is not None:
            if self._connection.lost:
                self._visit.outcome = "abandoned"
                return
            if self._visit.status is None:
                self._visit.status = 200
                head = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await self._send(head)
            await self._send(
                {"type": "http.response.body", "body": _event(event), "more_body": True}
            )
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _off_the_loop(self, function: Callable[..., T], *arguments: object) -> T:
        self._step = step = self._threads.submit(self._context.run, function, *arguments)
        return await asyncio.wrap_future(step)


def _find(method: str, path: str) -> tuple[str, Route]:
    if path in REPORTS:
        raise ApiError(403, "permission_denied", "this needs a tenant with `admin = true`")
    pattern = _ONE_MODEL if path.startswith("/v1/models/") else path
    if pattern not in _ROUTES:
        raise ApiError(404, "unknown_url", f"there is no such route; use {', '.join(_ROUTES)}")
    allowed, route = _ROUTES[pattern]
    if method != allowed:
        raise ApiError(405, "invalid_method", f"use {allowed}", headers={"allow": allowed})
    return pattern, route


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _event(event: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)
