"""`http.client` on the granted outbound HTTP, and with it urllib, urllib3 and requests.

A connection gets a stand-in for its socket. That takes one request as HTTP/1.1, has the host send
it, and gives the response back as HTTP/1.1, so the libraries' own code does all the rest.
"""

import io
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from wasmllm_sdk.http import _fetch, _wire
from wasmllm_sdk.http._messages import Request, Response

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def adapt_http_client(client: Any) -> None:
    client.HTTPConnection.connect = lambda connection: _connect(connection, "http")
    client.HTTPSConnection.connect = lambda connection: _connect(connection, "https")


def adapt_urllib3(connection: Any) -> None:
    adapt_http_client(connection)
    # It would ask the socket, and ours serves one request.
    connection.HTTPConnection.is_connected = property(lambda _: False)


def adapt_urllib(request: Any) -> None:
    """A failure to connect shows only once the response is read, where urllib does not wrap it."""
    do_open = request.AbstractHTTPHandler.do_open

    def wrapping(*args: Any, **kwargs: Any) -> Any:
        try:
            return do_open(*args, **kwargs)
        except _fetch.FetchError as error:
            if isinstance(error, _fetch.ReadTimeout):
                raise
            raise request.URLError(error) from None

    request.AbstractHTTPHandler.do_open = wrapping


def _connect(connection: Any, scheme: str) -> None:
    host, port = connection.host, connection.port
    if connection._tunnel_host:  # Or the proxy would get a request that it was only to pass on.
        host, port = connection._tunnel_host, connection._tunnel_port
    host = host if host.isascii() else host.encode("idna").decode()
    host = f"[{host}]" if ":" in host else host
    port = "" if port in (None, connection.default_port) else f":{port}"
    connection.sock = _Socket(f"{scheme}://{host}{port}", connection.timeout)
    connection.is_verified = True  # By the host; urllib3 warns otherwise.


class _Socket:
    def __init__(self, origin: str, timeout: object) -> None:
        self._origin = origin
        self._sent = io.BytesIO()
        self.settimeout(timeout)

    def settimeout(self, timeout: object) -> None:
        self._timeout = _fetch.seconds(timeout)

    def sendall(self, data: bytes) -> None:
        self._sent.write(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        self._sent.seek(0)
        request = _parse(self._origin, self._sent)
        return _wire.as_file(_serialize(_fetch.send(request, self._timeout)))

    def close(self) -> None:
        """The response outlives it, as it does a socket."""


def _parse(origin: str, sent: io.BytesIO) -> Request:
    method, target, _ = sent.readline().decode("latin-1").split(" ")
    url = origin + target if target.startswith("/") else target
    lines = [line.decode(errors="replace").partition(":") for line in iter(sent.readline, b"\r\n")]
    headers = [(name.lower(), value.strip()) for name, _, value in lines]
    if ("transfer-encoding", "chunked") not in headers:
        return Request(method, url, headers=headers, body=sent.read())
    pieces = []
    while size := int(sent.readline(), 16):
        pieces.append(sent.read(size))
        sent.readline()
    return Request(method, url, headers=headers, body=pieces)


def _serialize(response: Response) -> Iterator[bytes]:
    try:
        headers = [x for x in response.headers.entries() if x[0] not in _wire.HOSTS_OWN]
        lines = [f"HTTP/1.1 {response.status} {_PHRASES.get(response.status, '')}"]
        lines += [f"{name}: {value}" for name, value in headers]
        lines += ["connection: close"]
        if "content-length" in response.headers:
            yield "\r\n".join([*lines, "", ""]).encode()
            yield from response.chunks()
            return
        # In chunks, since only then do the libraries hand on each piece as it comes.
        yield "\r\n".join([*lines, "transfer-encoding: chunked", "", ""]).encode()
        for chunk in response.chunks():
            yield b"%x\r\n%b\r\n" % (len(chunk), chunk)
        yield b"0\r\n\r\n"
    finally:
        response.close()
