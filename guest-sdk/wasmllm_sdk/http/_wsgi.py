"""A WSGI app (PEP 3333) as a handler."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import unquote_to_bytes

from wasmllm_sdk.http import _wire
from wasmllm_sdk.http._addresses import client_of, server_of
from wasmllm_sdk.http._messages import Request, Response, split_url

App = Callable[[dict[str, Any], Any], Iterable[bytes]]


def answer(app: App, request: Request) -> Response:
    head: list[Any] = []
    pending: deque[bytes] = deque()
    is_sent = False

    def start_response(status: str, headers: Any, exc_info: Any = None) -> Callable[[bytes], None]:
        if exc_info and is_sent:
            raise exc_info[1]
        head[:] = status, headers
        return pending.append

    def pieces() -> Iterator[bytes]:
        """What the app gave to `write` goes before what it yields next."""
        for piece in chain(result, [b""]):
            pending.append(piece)
            while pending:
                yield pending.popleft()

    result = app(_environ(request), start_response)
    close = getattr(result, "close", lambda: None)
    try:
        body = filter(None, pieces())
        first = next(body, b"")
        if not head:
            raise RuntimeError("the WSGI app never called start_response")
        is_sent = True
        status, headers = int(head[0][:3]), [(name, _text(value)) for name, value in head[1]]
        return Response(chain([first], body), status=status, headers=headers).after(close)
    except BaseException:
        close()
        raise


def _environ(request: Request) -> dict[str, Any]:
    scheme, authority, target = split_url(request.url)
    path, _, query = target.partition("?")
    host, port = server_of(request)
    environ: dict[str, Any] = {
        "REQUEST_METHOD": request.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote_to_bytes(path or "/").decode("latin-1"),
        "QUERY_STRING": query.encode().decode("latin-1"),
        "RAW_URI": target,
        "SERVER_NAME": host,
        "SERVER_PORT": str(port),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "HTTP_HOST": authority or host,
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scheme or "http",
        "wsgi.input": _wire.as_file(request.chunks()),
        "wsgi.input_terminated": True,
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": False,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
    if client := client_of(request):
        environ |= {"REMOTE_ADDR": client[0], "REMOTE_PORT": str(client[1])}
    for name in request.headers:
        if "_" in name:
            continue  # Or a client's `x_user` could pass for a proxy's `x-user`.
        key = name.upper().replace("-", "_")
        key = key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"
        value = ("; " if name == "cookie" else ", ").join(request.headers.get_all(name))
        environ[key] = value.encode().decode("latin-1")
    return environ


def _text(value: str) -> str:
    """WSGI holds a header's bytes as Latin-1."""
    with suppress(UnicodeError):
        return value.encode("latin-1").decode()
    return value
