"""Uvicorn's HTTP/1.1 connection, with the bounds that it lacks."""

import asyncio
import select
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

IDLE_SECONDS = 30.0
"""How long a client may take over a request's head, or over the last bytes of a response."""
MAX_PIPELINED = 128

_EXTENSION = "wasmllm.connection"
_LOOK_SECONDS = 0.25
_TOO_LARGE = "The request's head or trailers are too large (limits.headers_kib).\n"


class Connection(HttpToolsProtocol):
    max_head_bytes: int
    max_stall_seconds: float
    """How long a write may wait for a client that reads nothing."""
    announce: Callable[[], object]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._pieces: list[bytes] = []
        # The parser calls it for each chunk, and one read can hold 40,000: so no Python runs then.
        self.on_body = self._pieces.append  # type: ignore[assignment, method-assign]
        self._unanswered: deque[RequestResponseCycle] = deque()
        """Uvicorn's `cycle` is the last of these, and the first is being answered."""
        super().__init__(*arguments, **keywords)

    @staticmethod
    def of(scope: Scope) -> "Connection":
        connection: Connection = scope["extensions"][_EXTENSION]
        return connection

    def cut(self) -> None:
        """End the response in a way that no client can take for complete."""
        self._disconnect()
        self.transport.close()
        self._start_idling()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.announce()
        super().connection_made(transport)
        self.lost = False
        self.on_lost: Callable[[], object] | None = None
        """ASGI tells of a lost client only through `receive`, which is held up behind the body."""
        self._undelivered = 0
        self._idle: asyncio.TimerHandle | None = None
        self._stall: asyncio.TimerHandle | None = None
        self._look: asyncio.TimerHandle | None = None
        self._start_idling()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._disconnect()
        self.lost = True
        _cancel(self._idle)
        _cancel(self._stall)
        _cancel(self._look)
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        # The parser gathers a URL, a header or a trailer of any length before it calls back.
        self._undelivered += len(data)
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                self._refuse(HTTPStatus.BAD_REQUEST)
                return
        self._deliver_body()
        self._watch_while_paused()
        if self._undelivered > self.max_head_bytes:
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _TOO_LARGE)

    def on_message_begin(self) -> None:
        self.announce()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT" or len(self.pipeline) >= MAX_PIPELINED:
            raise httptools.HttpParserError
        if self.parser.should_upgrade():
            return
        self._undelivered = 0
        _cancel(self._idle)
        self.scope["extensions"] = {_EXTENSION: self}  # type: ignore[dict-item]
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self.headers = []  # Or trailers would join the headers, past any proxy that checked those.

    def on_message_complete(self) -> None:
        self._deliver_body()
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if not self.pipeline:
                self.flow.resume_reading()  # A large body paused it, and only a read finds an end.

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if not self.pipeline or self.transport.is_closing():
            self._start_idling()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self.loop.call_later(self.max_stall_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._stall)

    def _deliver_body(self) -> None:
        if self._pieces:
            self._undelivered = 0
            super().on_body(b"".join(self._pieces))
            self._pieces.clear()

    def _watch_while_paused(self) -> None:
        """Linux can tell that a client has left though what it sent is still unread."""
        if self.flow.read_paused and not self._look and hasattr(select, "POLLRDHUP"):
            self._look = self.loop.call_later(_LOOK_SECONDS, self._look_for_hang_up)

    def _look_for_hang_up(self) -> None:
        self._look = None
        if self.flow.read_paused and not self.transport.is_closing():
            poll = select.poll()
            poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
            if poll.poll(0):
                self.transport.abort()
            else:
                self._watch_while_paused()

    def _disconnect(self) -> None:
        for cycle in self._unanswered:
            cycle.disconnected = True

    def _refuse(self, status: HTTPStatus, text: str = "") -> None:
        """Hang up, with a status unless that could land inside another response."""
        cycle = self.cycle
        busy = self.pipeline or (cycle and cycle.response_started and not cycle.response_complete)
        if not busy and not self.transport.is_closing():
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
            self.transport.write(f"{head}content-length: {len(text)}\r\n\r\n{text}".encode())
        self.transport.close()

    def _head_without_upgrade(self) -> bytes:
        """Some clients offer HTTP/2 with each request, and the parser then skips the body."""
        version = self.parser.get_http_version().encode()
        line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([line, *headers, b"", b""])

    def _start_idling(self) -> None:
        _cancel(self._idle)
        if not self.lost:
            self._idle = self.loop.call_later(IDLE_SECONDS, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
