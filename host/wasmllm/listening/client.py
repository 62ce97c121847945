"""The far end of one request: its body within a limit, its leaving, and the answer to it."""

from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from starlette.types import Receive, Scope, Send

from wasmllm.listening.connection import Connection

Header = tuple[bytes, bytes]


@dataclass
class Visit:
    """What an observer may know of a request. Only `headers` holds a client's own text."""

    app: str
    route: str
    method: str
    headers: list[Header]
    status: int | None = None
    """None if the client left before an answer began."""
    outcome: Literal["answered", "refused", "failed", "timed-out", "abandoned"] = "answered"


class BodyTooLarge(Exception):
    def __init__(self, limit_mib: int) -> None:
        self.limit_mib = limit_mib


class ClientLeft(Exception):
    """The body ended early."""


class Client:
    """It keeps the status in `visit`, whose `app` and `route` are for the router to fill in."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.visit = Visit("", "", scope["method"], scope["headers"])
        self._receive = receive
        self._send = send
        self._connection = Connection.of(scope)
        self._on_leaving: Callable[[], object] | None = None

    @property
    def has_left(self) -> bool:
        return self._connection.lost

    @property
    def has_sent_all(self) -> bool:
        """If so, reading the body never waits. `cycle` is of this request, or of one behind it."""
        return not self._connection.cycle.more_body

    def on_leaving(self, stop: Callable[[], object]) -> None:
        """Call `stop`, on the event loop, if the client leaves before its answer has ended."""
        self._on_leaving = stop
        self._connection.on_lost = self._left
        if self.has_left:
            self._left()

    def check_length(self, limit_mib: int) -> None:
        """Raise `BodyTooLarge` if the head announces too much."""
        announced = dict(self.visit.headers).get(b"content-length", b"").lstrip(b"0")
        if int(announced or 0) > limit_mib << 20:
            raise BodyTooLarge(limit_mib)

    async def chunks(self, limit_mib: int) -> AsyncIterator[bytes]:
        """The body as it comes. Raises `BodyTooLarge` or `ClientLeft`."""
        size = 0
        while (message := await self._receive())["type"] == "http.request":
            if (size := size + len(message["body"])) > limit_mib << 20:
                raise BodyTooLarge(limit_mib)
            yield message["body"]
            if not message["more_body"]:
                return
        raise ClientLeft

    async def read(self, limit_mib: int) -> bytes:
        self.check_length(limit_mib)
        body = bytearray()
        async for chunk in self.chunks(limit_mib):
            body += chunk
        return bytes(body)

    async def begin(self, status: int, headers: Iterable[Header]) -> None:
        self.visit.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, chunk: bytes) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def end(self, chunk: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": chunk})
        self._on_leaving = None

    async def respond(self, status: int, body: bytes, *headers: Header) -> None:
        """A whole answer at once."""
        await self.begin(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.end(body)

    async def say(self, status: int, text: str, *headers: Header) -> None:
        kind = (b"content-type", b"text/plain; charset=utf-8")
        await self.respond(status, text.encode(), kind, *headers)

    def cut(self) -> None:
        """End the answer in a way that no client can take for complete."""
        self._on_leaving = None
        self._connection.cut()

    def _left(self) -> None:
        if self._on_leaving:
            self.visit.outcome = "abandoned"
            self._on_leaving()
