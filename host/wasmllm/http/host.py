"""The ASGI app that routes each request to a fresh guest."""

import asyncio
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import httpx
from starlette.types import Receive, Scope, Send

from wasmllm import wasi
from wasmllm.config.limits import Limits
from wasmllm.http.app import App, Handler, StaticResponse
from wasmllm.http.exchange import Exchange, too_large
from wasmllm.http.routing import Mount, Router
from wasmllm.ledger import Ledgers
from wasmllm.listening import Admission, BodyTooLarge, Client, Visit, authority
from wasmllm.sandbox import Guest, Instance, Program, Sandbox, Spares
from wasmllm.wasi import filesystem
from wasmllm.wasi.http import HANDLE, Network, Origin
from wasmllm.wasi.http.fields import received
from wasmllm.wasi.http.messages import AUTHORITY, RequestHead

Observer = Callable[[Visit], AbstractContextManager[object]]
"""Wraps each routed request. The guest's thread sees the context variables that it sets."""
GuestObserver = Callable[[str], AbstractContextManager[object]]
"""Wraps each guest's run, on the guest's thread, and is given the guest's name."""

_RESERVED = "/.well-known/spin/"
_IDLE_CONNECTIONS = 32


@dataclass(frozen=True)
class _Loaded:
    program: Program
    spares: Spares
    files: filesystem.Directory


class Host:
    """Making one compiles and checks every component. It is served by `server.serve`."""

    def __init__(
        self,
        apps: Sequence[App],
        limits: Limits,
        ledgers: Ledgers,
        observer: Observer = lambda _: nullcontext(),
        guest_observer: GuestObserver = lambda _: nullcontext(),
    ) -> None:
        self._apps = apps
        self._limits = limits
        self._ledgers = ledgers
        self._observer = observer
        self._guest_observer = guest_observer
        self._router = Router(apps)
        self._admission = Admission(limits.max_concurrent_requests, len(apps))
        self._transports: dict[App, httpx.AsyncHTTPTransport] = {}
        self._transports_lock = threading.Lock()
        with ExitStack() as stack:
            sandbox = stack.enter_context(Sandbox())
            targets = (mount.route.target for mount in self._router.mounts)
            handlers = dict.fromkeys(target for target in targets if isinstance(target, Handler))
            self._loaded = {handler: _load(sandbox, handler, limits) for handler in handlers}
            self._threads = stack.enter_context(
                ThreadPoolExecutor(limits.max_concurrent_requests, "wasmllm-guest")
            )
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def describe(self, url: str) -> list[str]:
        """A line for each route, for a host that listens at `url`."""
        lines = []
        for mount in self._router.mounts:
            app, target, origin = mount.app, mount.route.target, httpx.URL(url)
            if self._router.is_shadowed(mount):
                origin = origin.copy_with(host=f"{app.label}.localhost")
            name = target.name if isinstance(target, Handler) else "(static)"
            lines.append(f"{app.name}/{name}: {origin}{mount.pattern or '/'}")
        return lines

    def unserved(self, handler: Handler) -> list[str]:
        """The interfaces that it imports and that would trap if called."""
        return self._loaded[handler].program.unserved if handler in self._loaded else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Client(scope, receive, send)
        path, headers = scope["raw_path"].decode(), scope["headers"]
        hosts = [value.decode("latin-1") for name, value in headers if name == b"host"]
        host = hosts[0] if hosts else authority(*scope["server"])
        head_size = sum(len(name) + len(value) + 4 for name, value in headers)
        if head_size + len(path) + len(scope["query_string"]) > self._limits.headers_kib << 10:
            await client.say(431, "The request's head is too large (limits.headers_kib).\n")
        elif len(hosts) > 1 or not AUTHORITY.fullmatch(host):
            await client.say(400, "The Host header is invalid.\n")
        elif path == f"{_RESERVED}health":
            await client.say(200, "OK")
        elif path.startswith(_RESERVED) or not (mount := self._router.find(host, path)):
            await client.say(404, "No route matches this path.\n")
        else:
            client.visit.app, client.visit.route = mount.app.name, mount.pattern or "/"
            with self._observer(client.visit):
                await self._answer(mount, host, client)

    async def _answer(self, mount: Mount, host: str, client: Client) -> None:
        app, target, limits, scope = mount.app, mount.route.target, self._limits, client.scope
        if isinstance(target, StaticResponse):
            return await _send_static(client, target)
        try:
            client.check_length(limits.request_body_mib)
        except BodyTooLarge:
            client.visit.outcome = "refused"
            return await client.say(413, too_large(limits.request_body_mib))
        if not await self._admission.enter(app.name):
            client.visit.outcome = "refused"
            text = "Too many requests are in flight (limits.max_concurrent_requests).\n"
            return await client.say(503, text, (b"retry-after", b"1"))
        try:
            name, seconds = f"{app.name}/{target.name}", limits.request_timeout_seconds
            guest = Guest(name, limits, seconds, self._ledgers[app.name])
            instance = self._instance(guest, target, self._network(app, target, scope))
            await Exchange(guest, client).run(instance, _head(mount, host, scope), self._threads)
        finally:
            self._admission.leave(app.name)

    @contextmanager
    def _instance(self, guest: Guest, handler: Handler, network: Network) -> Iterator[Instance]:
        loaded = self._loaded[handler]
        with self._guest_observer(guest.name):
            wasi.provide(guest, handler.environment, loaded.files, network)
            handler.provide(guest)
            with loaded.spares.instantiate(guest) as instance:
                yield instance

    def _network(self, app: App, handler: Handler, scope: Scope) -> Network:
        origin = None
        if handler.allows_self:
            # Our end of this very connection: the client's Host header could name any machine.
            address = authority(*scope["server"])
            own = f"{app.label}.localhost:{scope['server'][1]}" if len(self._apps) > 1 else address
            origin = Origin(httpx.URL(f"http://{address}"), own)
        transport = functools.partial(self._transport, app)
        return Network(asyncio.get_running_loop(), transport, handler.allows, origin)

    def _transport(self, app: App) -> httpx.AsyncHTTPTransport:
        """Apps share no connection. Made on first use, since loading certificates is slow."""
        with self._transports_lock:
            if app not in self._transports:
                limits = httpx.Limits(max_keepalive_connections=_IDLE_CONNECTIONS)
                self._transports[app] = httpx.AsyncHTTPTransport(limits=limits)
            return self._transports[app]


def _load(sandbox: Sandbox, handler: Handler, limits: Limits) -> _Loaded:
    program = sandbox.load(handler.source, [*wasi.INTERFACES, *handler.interfaces])
    program.require(*HANDLE)
    return _Loaded(program, Spares(sandbox, program, limits), filesystem.mount(handler.files))


def _head(mount: Mount, host: str, scope: Scope) -> RequestHead:
    path, query = scope["raw_path"].decode(), scope["query_string"].decode(errors="replace")
    target = f"{path}?{query}" if query else path
    ours = [
        ("spin-full-url", f"{scope['scheme']}://{host}{target}".encode()),
        ("spin-client-addr", authority(*scope["client"] or ("0.0.0.0", 0)).encode()),
        *mount.headers(path),
    ]
    # A guest trusts these headers, so a client cannot supply them.
    names = {name for name, _ in ours}
    theirs = [
        (name, value)
        for name, value in received(scope["headers"])
        if name not in names and not name.startswith("spin-path-match-")
    ]
    return RequestHead(scope["method"], scope["scheme"], host, target, theirs + ours)


async def _send_static(client: Client, response: StaticResponse) -> None:
    headers = [
        (name.encode(), value.encode())
        for name, value in response.headers
        if name.lower() not in ("content-length", "transfer-encoding")
    ]
    if response.status in (204, 304):
        await client.begin(response.status, headers)
        await client.end()
    else:
        await client.respond(response.status, response.body, *headers)
