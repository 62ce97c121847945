"""Requests and responses, which need no host: a test can make and read both."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from http import HTTPStatus
from typing import Any, ParamSpec, Self
from urllib.parse import parse_qsl, unquote

from wasmllm_sdk import _host, _waiting
from wasmllm_sdk.http._headers import Fields, Headers

Body = str | bytes | Iterable[str | bytes] | AsyncIterable[str | bytes]
"""A whole body, or pieces that are sent as they come."""

P = ParamSpec("P")

_PARAMETER = "spin-path-match-"
# urllib builds its table on first use. At import, that is once; later, it would be each request.
unquote("%20")


class HttpError(Exception):
    """Raised in a handler, it is answered with its status and its message."""

    def __init__(self, status: int, message: str | None = None) -> None:
        super().__init__(HTTPStatus(status).phrase if message is None else message)
        self.status = status


class _Message:
    def __init__(self, headers: Fields, body: Body) -> None:
        self.headers = Headers(headers)
        whole = isinstance(body, str | bytes | bytearray | memoryview)
        if not whole and (isinstance(body, dict) or not isinstance(body, Iterable | AsyncIterable)):
            raise TypeError(
                f"a body is text, bytes or an iterable of them, not {type(body).__name__}; "
                "for JSON, use JsonResponse or `json=`"
            )
        self._whole = _host.data(body, "a body") if whole else None
        self._pieces: Any = () if whole else body

    @property
    def body(self) -> bytes:
        """The whole body, or what `chunks` has left of it."""
        if self._whole is None:
            self._whole = b"".join(self.chunks())
        return self._whole

    @property
    def is_streamed(self) -> bool:
        """Whether the body has yet to be made or read."""
        return self._whole is None

    def chunks(self) -> Iterator[bytes]:
        """The body as it comes, without keeping it."""
        if self._needs_loop:
            self._whole = _waiting.run(self._gather())
        for piece in self._pieces if self._whole is None else (self._whole,):
            if chunk := _host.data(piece, "each piece of a body"):
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """As `chunks`, while other tasks run."""
        if self._whole is None and isinstance(self._pieces, AsyncIterable):
            async for piece in self._pieces:
                if chunk := _host.data(piece, "each piece of a body"):
                    yield chunk
        else:
            for chunk in self.chunks():
                yield chunk
                await _waiting.turn()

    @property
    def _needs_loop(self) -> bool:
        return self._whole is None and not isinstance(self._pieces, Iterable)

    async def _gather(self) -> bytes:
        return b"".join([chunk async for chunk in self])

    def text(self) -> str:
        return self.body.decode(errors="replace").removeprefix("\ufeff")

    def json(self) -> Any:
        return json.loads(self.text())

    def close(self) -> None:
        """Stop whatever makes a streamed body: a generator, a model or a server."""
        if close := getattr(self._pieces, "close", None):
            close()


class Request(_Message):
    def __init__(self, method: str, url: str, *, headers: Fields = (), body: Body = b"") -> None:
        super().__init__(headers, body)
        self.method = method
        self.url = url
        """Absolute, or only a path with its query."""

    @property
    def _target(self) -> str:
        return split_url(self.url)[2]

    @property
    def path(self) -> str:
        """Decoded, and without the query."""
        return unquote(self._target.partition("?")[0]) or "/"

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._target.partition("?")[2], keep_blank_values=True))

    @property
    def parameters(self) -> dict[str, str]:
        """What the route's `:name` segments matched, by their names in lower case."""
        return {
            name.removeprefix(_PARAMETER).replace("-", "_"): unquote(value)
            for name, value in self.headers.items()
            if name.startswith(_PARAMETER)
        }

    def form(self) -> dict[str, str]:
        """The fields of a URL-encoded form."""
        return dict(parse_qsl(self.text(), keep_blank_values=True))

    def json(self) -> Any:
        """A body that is not JSON is answered with 400."""
        try:
            return super().json()
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"the request's body is not JSON: {error}") from None


class Response(_Message):
    """Unless `headers` has a content type, the handler sends it as plain text."""

    def __init__(self, body: Body = b"", *, status: int = 200, headers: Fields = ()) -> None:
        if not isinstance(status, int) or not 200 <= status <= 999:
            raise ValueError(f"{status!r:.40} cannot be the status of a response")
        super().__init__(headers, body)
        self.status = int(status)
        self._later: list[Callable[[], object]] = []

    def after(self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Self:
        """Call `function`, which may be async, once the client has this response.

        It runs within the request's time limit. Under test, `close` runs it.
        """
        self._later.append(partial(function, *args, **kwargs))
        return self

    def close(self) -> None:
        """Stop whatever makes a streamed body, then do what `after` was given, in its order."""
        super().close()
        if self._later:
            with ExitStack() as stack:  # One failure keeps no other from running.
                while self._later:
                    stack.callback(_call, self._later.pop())

    async def _close_async(self) -> None:
        async with AsyncExitStack() as stack:
            while self._later:
                stack.push_async_callback(_call_async, self._later.pop())
            stack.push_async_callback(_call_async, getattr(self._pieces, "aclose", super().close))


def _call(function: Callable[[], object]) -> None:
    if isinstance(result := function(), Awaitable):
        _waiting.run(result)


async def _call_async(function: Callable[[], object]) -> None:
    if isinstance(result := function(), Awaitable):
        await result


def split_url(url: str) -> tuple[str, str, str]:
    """The scheme, the authority and the rest. To urlsplit, the path `//a/b` would name a host."""
    url = url.partition("#")[0]
    if url.startswith("/") or "://" not in url:
        return "", "", url
    scheme, _, rest = url.partition("://")
    authority = rest.partition("/")[0].partition("?")[0]
    return scheme.lower(), authority, rest[len(authority) :]
