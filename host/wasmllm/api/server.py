"""The ASGI app: who is asking, whether there is room, and a route's answer on the wire."""

from collections.abc import Mapping
from contextlib import aclosing, closing

import anyio
import msgspec
from starlette.types import Receive, Scope, Send

from wasmllm.api import census, completions, responses, retrieval, spin
from wasmllm.api.caller import Caller, Json, Route, Stream
from wasmllm.api.errors import ApiError
from wasmllm.api.keys import Keys, Tenant
from wasmllm.api.pacing import Pacing
from wasmllm.calls import Deadline
from wasmllm.config.limits import Limits
from wasmllm.listening import Admission, BodyTooLarge, Client, ClientLeft
from wasmllm.telemetry import Service
from wasmllm.telemetry.admin import PROBES, REPORTS

MAX_BODY_MIB = 32
"""Room for the largest image. A body is parsed whole, so `census` bounds what is in it too."""

_ONE_MODEL = "/v1/models/{model}"
_ROUTES: Mapping[str, tuple[str, Route]] = {
    "/v1/models": ("GET", retrieval.models),
    _ONE_MODEL: ("GET", retrieval.model),
    "/v1/completions": ("POST", completions.complete),
    "/v1/chat/completions": ("POST", completions.chat),
    "/v1/responses": ("POST", responses.respond),
    "/v1/embeddings": ("POST", retrieval.embeddings),
    "/v1/rerank": ("POST", retrieval.rerank),
    "/v2/rerank": ("POST", retrieval.rerank),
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
        self._threads = anyio.CapacityLimiter(places)
        self._pacing = Pacing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, client = scope["path"], Client(scope, receive, send)
        try:
            tenant = None if path in PROBES else self._keys.identify(dict(scope["headers"]))
            if tenant is None or (path in REPORTS and tenant.is_admin):
                await self._service.admin(scope, receive, send)
                return
            pattern, route = _find(scope["method"], path)
        except ApiError as error:
            await _respond(client, error.body, error.status, error.headers)
            return
        client.visit.app, client.visit.route = tenant.name, pattern
        self._pacing.note_arrival(tenant.name)
        with self._service.observe_request(client.visit):
            if not await self._admission.enter(tenant.name):
                message = "too many requests are in flight (`max_concurrent_requests`); try again"
                await _fail(
                    client, ApiError(503, "overloaded", message, None, {"retry-after": "1"})
                )
                return
            try:
                await self._answer(client, route, tenant)
            finally:
                self._admission.leave(tenant.name)

    async def _answer(self, client: Client, route: Route, tenant: Tenant) -> None:
        seconds, backend = self._limits.request_timeout_seconds, self._service.backend
        deadline, stream = Deadline(seconds), None
        client.on_leaving(deadline.expire)
        try:
            with anyio.fail_after(seconds + _GRACE_SECONDS):
                body = await client.read(min(self._limits.request_body_mib, MAX_BODY_MIB))
                is_large = len(body) > census.SURELY_WITHIN_BYTES
                turn = await self._pacing.turn(tenant.name, deadline) if is_large else None
                caller = Caller(
                    backend, tenant, deadline, client.scope["path"], body, self._threads, turn
                )
                with closing(caller):
                    if turn:
                        await caller.off_the_loop(lambda: census.check_values(body))
                    answer = await route(caller)
                    if isinstance(answer, Stream):
                        await _stream(client, stream := answer)
                    else:
                        await _respond(client, answer)
        except BodyTooLarge as error:
            message = f"the body is over {error.limit_mib} MiB; split it"
            failure = ApiError(413, "request_too_large", message)
        except ClientLeft:
            failure = ApiError(400, "invalid_json", "the body is incomplete")
        except TimeoutError:
            message = f"the request took over {seconds:g} s (`request_timeout_seconds`)"
            failure = ApiError(408, "timeout", message)
        except anyio.get_cancelled_exc_class():
            failure = ApiError(503, "overloaded", "the server is stopping; try another")
        except Exception as error:
            failure = ApiError.of(error)
        else:
            return
        await _fail(client, failure, stream)


async def _stream(client: Client, stream: Stream) -> None:
    """The head waits for the first event, so that a refusal still gets its own status."""
    async with aclosing(stream.events) as events:
        async for event in events:
            if client.has_left:
                return
            if client.visit.status is None:
                await client.begin(200, _STREAM_HEADERS)
            await client.write(_event(event))
    await client.end(stream.ending)


async def _fail(client: Client, error: ApiError, stream: Stream | None = None) -> None:
    visit = client.visit
    if client.has_left:
        visit.outcome = "abandoned"
        return
    visit.outcome = "failed" if error.status == 500 else "refused"
    visit.outcome = "timed-out" if error.code == "timeout" else visit.outcome
    if visit.status is None:
        await _respond(client, error.body, error.status, error.headers)
        return
    if stream is None:
        client.cut()
        return
    with anyio.move_on_after(_GRACE_SECONDS) as grace:
        await client.end(b"".join(map(_event, stream.failing(error))))
    if grace.cancelled_caught:
        client.cut()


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


async def _respond(
    client: Client, body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> None:
    named = {"content-type": "application/json", **(headers or {})}
    encoded = ((name.encode(), value.encode()) for name, value in named.items())
    await client.respond(status, msgspec.json.encode(body), *encoded)


def _event(event: Json) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))
