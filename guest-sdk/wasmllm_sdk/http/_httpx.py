"""httpx's own two transports, on the granted outbound HTTP."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from wasmllm_sdk.http import _fetch
from wasmllm_sdk.http._messages import Body, Request, Response


def adapt(httpx: Any) -> None:
    """Their classes stay, so a transport that the app makes or extends works too."""

    @contextmanager
    def translated(otherwise: type[Exception]) -> Iterator[None]:
        try:
            yield
        except _fetch.ReadTimeout as error:
            raise httpx.ReadTimeout(str(error)) from None
        except _fetch.ConnectTimeout as error:
            raise httpx.ConnectTimeout(str(error)) from None
        except _fetch.FetchError as error:
            raise otherwise(str(error)) from None

    class Download(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, response: Response) -> None:
            self._response = response

        def __iter__(self) -> Iterator[bytes]:
            with translated(httpx.ReadError):
                yield from self._response.chunks()

        async def __aiter__(self) -> AsyncIterator[bytes]:
            with translated(httpx.ReadError):
                async for chunk in self._response:
                    yield chunk

        def close(self) -> None:
            self._response.close()

        async def aclose(self) -> None:
            self.close()

    def ours(request: Any, body: Body) -> tuple[Request, float]:
        url = request.url
        if url.scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol("a request's URL must start with http:// or https://")
        address = f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}"
        timeout = _fetch.seconds(request.extensions.get("timeout", {}).get("read"))
        headers = request.headers.multi_items()
        return Request(request.method, address, headers=headers, body=body), timeout

    def theirs(response: Response) -> Any:
        headers = [(name, value.encode()) for name, value in response.headers.entries()]
        return httpx.Response(response.status, headers=headers, stream=Download(response))

    def handle_request(_: object, request: Any) -> Any:
        with translated(httpx.ConnectError):
            return theirs(_fetch.send(*ours(request, request.stream)))

    async def handle_async_request(_: object, request: Any) -> Any:
        with translated(httpx.ConnectError):
            return theirs(await _fetch.send_async(*ours(request, await request.aread())))

    def without_pool(*args: object, **kwargs: object) -> None:
        """The host has the connections, and their settings."""

    httpx.HTTPTransport.__init__ = httpx.AsyncHTTPTransport.__init__ = without_pool
    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request
    for transport, base, names in (
        (httpx.HTTPTransport, httpx.BaseTransport, ("__enter__", "__exit__", "close")),
        (httpx.AsyncHTTPTransport, httpx.AsyncBaseTransport, ("__aenter__", "__aexit__", "aclose")),
    ):
        for name in names:
            setattr(transport, name, getattr(base, name))
