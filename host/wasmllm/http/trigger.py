"""The ASGI app that routes each request to a guest."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from starlette.types import Receive, Scope, Send

from wasmllm.apps.host import App
from wasmllm.config.limits import Limits
from wasmllm.config.manifest import Manifest
from wasmllm.config.manifest_tables import StaticResponse
from wasmllm.http.chaining import MAX_DEPTH, Link, Signer
from wasmllm.http.exchange import Exchange, too_large
from wasmllm.http.routing import Mount, Router, label_of
from wasmllm.listening import Admission, BodyTooLarge, Client, Visit, authority
from wasmllm.wasi.http import Origin
from wasmllm.wasi.http.fields import received
from wasmllm.wasi.http.messages import AUTHORITY, RequestHead
from wasmllm.wasi.http.outbound import CHAINED

logger = logging.getLogger(__name__)

_RESERVED = "/.well-known/spin/"


class Trigger:
    """`observe` wraps each routed request, whose guest sees the context variables that it sets."""

    def __init__(
        self, limits: Limits, observe: Callable[[Visit], AbstractContextManager[object]]
    ) -> None:
        self._limits = limits
        self._observe = observe
        self.admission = Admission(limits.max_concurrent_requests, 0)
        """Other triggers take places here too, as all guests share the threads."""
        self._signer = Signer()
        self.route(Router([]), [])

    def route(self, router: Router, apps: Sequence[App]) -> None:
        """Before serving, or on the event loop. Requests in flight keep the apps that they have."""
        self._router, self._apps = router, {app.name: app for app in apps}
        self.admission.share_among(len(apps))

    def origin(self, ours: str, app: str) -> Origin:
        """For a guest that no request began. `ours` is an address at which the trigger listens."""
        return Origin(ours, self._signer.signature(label_of(app), 1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Client(scope, receive, send)
        path, headers = scope["raw_path"].decode(), scope["headers"]
        hosts = [value.decode("latin-1") for name, value in headers if name == b"host"]
        host = hosts[0] if hosts else authority(*scope["server"])
        if link := self._signer.verify(host):
            host = self._host_of(link, *scope["server"])
        is_chained = host.lower().partition(":")[0].endswith(CHAINED)
        head_size = sum(len(name) + len(value) + 4 for name, value in headers)
        if head_size + len(path) + len(scope["query_string"]) > self._limits.headers_kib << 10:
            await client.say(431, "The request's head is too large (limits.headers_kib).\n")
        elif len(hosts) > 1 or not AUTHORITY.fullmatch(host) or (is_chained and not link):
            await client.say(400, "The Host header is invalid.\n")
        elif link and link.depth > MAX_DEPTH:
            logger.warning("%s calls itself over %d deep; look for a loop", link.label, MAX_DEPTH)
            await client.say(508, f"The app's requests to itself go over {MAX_DEPTH} deep.\n")
        elif link and not self._router.serves(link.label):  # Or another app would get it.
            await client.say(404, "The app is no longer served.\n")
        elif link and is_chained:
            mount = self._router.find_component(link.label, host)
            await self._dispatch(mount, host, link, client)
        elif path == f"{_RESERVED}health":
            await client.say(200, "OK")
        elif path == f"{_RESERVED}info" and (app := self._router.app_at(host)):
            await client.respond(200, _info(app), (b"content-type", b"application/json"))
        else:
            mount = None if path.startswith(_RESERVED) else self._router.find(host, path)
            await self._dispatch(mount, host, link, client)

    def _host_of(self, link: Link, address: str, port: int) -> str:
        """The name under which a guest's request to its own app is routed."""
        if link.host.endswith(CHAINED):
            return link.host
        return f"{link.label}.localhost:{port}" if len(self._apps) > 1 else authority(address, port)

    async def _dispatch(
        self, mount: Mount | None, host: str, link: Link | None, client: Client
    ) -> None:
        if mount is None and host.endswith(CHAINED):
            return await client.say(404, "The app has no such component with an HTTP trigger.\n")
        if mount is None:
            return await client.say(404, "No route matches this path.\n")
        client.visit.app, client.visit.route = mount.app.name, mount.pattern or "/"
        with self._observe(client.visit):
            await self._answer(mount, host, link.depth if link else 0, client)

    async def _answer(self, mount: Mount, host: str, depth: int, client: Client) -> None:
        app, target, limits = self._apps[mount.app.name], mount.route.target, self._limits
        if isinstance(target, StaticResponse):
            return await _send_static(client, target)
        try:
            client.check_length(limits.request_body_mib)
        except BodyTooLarge:
            client.visit.outcome = "refused"
            return await client.say(413, too_large(limits.request_body_mib))
        with app.hold() as held:
            if not await self.admission.enter(app.name):
                client.visit.outcome = "refused"
                text = "Too many requests are in flight (limits.max_concurrent_requests).\n"
                return await client.say(503, text, (b"retry-after", b"1"))
            held.callback(self.admission.leave, app.name)
            guest = held.enter_context(app.guest_for_request(target))
            # Our end of this very connection: the client's Host header could name any machine.
            ours = authority(*client.scope["server"])
            guest.provide(Origin(ours, self._signer.signature(mount.label, depth + 1)))
            await Exchange(guest, client, _head(mount, host, client.scope)).run(app, target)


def _info(app: Manifest) -> bytes:
    version = {"version": app.version} if app.version else {}
    return json.dumps({"name": app.name, **version}, indent=2, ensure_ascii=False).encode()


def _head(mount: Mount, host: str, scope: Scope) -> RequestHead:
    path, query = scope["raw_path"].decode(), scope["query_string"].decode(errors="replace")
    target = f"{path}?{query}" if query else path
    # As in Spin, a request from another component comes from no address.
    address = None if host.endswith(CHAINED) else scope["client"]
    ours = [
        ("spin-full-url", f"{scope['scheme']}://{host}{target}".encode()),
        ("spin-client-addr", authority(*address or ("0.0.0.0", 0)).encode()),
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
        (name.encode(), value.strip().encode())
        for name, value in response.headers.items()
        if name.lower() not in ("content-length", "transfer-encoding")
    ]
    if response.status_code in (204, 304):
        await client.begin(response.status_code, headers)
        await client.end()
    else:
        await client.respond(response.status_code, response.body.encode(), *headers)
