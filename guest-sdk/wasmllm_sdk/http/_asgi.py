"""An ASGI 3 app as a handler. An instance lasts for one request, and so does the app's lifespan."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from wasmllm_sdk import _waiting
from wasmllm_sdk.http._addresses import client_of, server_of
from wasmllm_sdk.http._messages import Request, Response, split_url

Message = dict[str, Any]
App = Callable[[Message, Any, Any], Awaitable[None]]


async def answer(app: App, request: Request) -> Response:
    async with AsyncExitStack() as stack:
        state = await stack.enter_async_context(_lifespan(app))
        stack.push_async_callback(_waiting.other_tasks, asyncio.all_tasks())
        exchange = _Exchange(app, request, state)
        stack.push_async_callback(exchange.finish)
        start = await exchange.take("http.response.start")
        headers = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in start.get("headers", ())
        ]
        first = await exchange.take("http.response.body")
        response = Response(exchange.body(first), status=start["status"], headers=headers)
        return response.after(stack.pop_all().aclose)


class _Exchange:
    """`send` returns once the next message is wanted, so work after the last delays nobody."""

    def __init__(self, app: App, request: Request, state: Message) -> None:
        self._upload: Iterator[bytes] | None = request.chunks()
        self._sent: asyncio.Queue[tuple[Message, asyncio.Event] | None] = asyncio.Queue()
        self._taken = asyncio.Event()
        self._ended = asyncio.Event()
        self._task: asyncio.Future[None] | None = asyncio.ensure_future(
            app(_scope(request, state), self._receive, self._send)
        )
        self._task.add_done_callback(lambda _: self._sent.put_nowait(None))

    async def take(self, kind: str) -> Message:
        self._taken.set()
        if (sent := await self._sent.get()) is None:
            await self.finish()
            raise RuntimeError(f"the ASGI app returned without sending {kind}")
        message, self._taken = sent
        if message["type"] != kind:
            raise RuntimeError(f"the ASGI app sent {message['type']} in the place of {kind}")
        return message

    async def body(self, message: Message) -> AsyncIterator[bytes]:
        yield message.get("body", b"")
        while message.get("more_body"):
            message = await self.take("http.response.body")
            yield message.get("body", b"")

    async def finish(self) -> None:
        """Let the app run to its end, and raise what it raised, once."""
        self._ended.set()
        self._taken.set()
        while not self._sent.empty():
            if sent := self._sent.get_nowait():
                sent[1].set()
        if task := self._task:
            self._task = None
            await task

    async def _receive(self) -> Message:
        if self._upload is None or self._ended.is_set():
            await self._ended.wait()
            return {"type": "http.disconnect"}
        if not (chunk := next(self._upload, b"")):
            self._upload = None
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def _send(self, message: Message) -> None:
        if self._ended.is_set():
            raise ConnectionError("the response has ended")
        self._sent.put_nowait((message, taken := asyncio.Event()))
        await taken.wait()


def _scope(request: Request, state: Message) -> Message:
    scheme, authority, target = split_url(request.url)
    path, _, query = target.partition("?")
    headers = request.headers.entries()
    if authority and "host" not in request.headers:
        headers.insert(0, ("host", authority))
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": scheme or "http",
        "path": request.path,
        "raw_path": path.encode(),
        "query_string": query.encode(),
        "root_path": "",
        "headers": [(name.encode(), value.encode()) for name, value in headers],
        "client": client_of(request),
        "server": server_of(request),
        "state": dict(state),
    }


@asynccontextmanager
async def _lifespan(app: App) -> AsyncIterator[Message]:
    """An app that knows no lifespan may raise, or answer with anything else."""
    state: Message = {}
    events: asyncio.Queue[Message] = asyncio.Queue()
    answers: asyncio.Queue[Message] = asyncio.Queue()
    before = asyncio.all_tasks()
    scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
    task = asyncio.ensure_future(app(scope, events.get, answers.put))
    task.add_done_callback(lambda _: answers.put_nowait({"type": "returned"}))

    async def announce(event: str) -> bool:
        events.put_nowait({"type": f"lifespan.{event}"})
        reply = await answers.get()
        if reply["type"] == f"lifespan.{event}.failed":
            raise RuntimeError(f"the ASGI app's {event} failed: {reply.get('message', '')}")
        return bool(reply["type"] == f"lifespan.{event}.complete")

    try:
        has_started = await announce("startup")
        try:
            yield state
        finally:
            if has_started:
                await announce("shutdown")
    finally:
        left = {task, *asyncio.all_tasks()} - before
        for each in left:
            each.cancel()
        await asyncio.gather(*left, return_exceptions=True)
