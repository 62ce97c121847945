"""A server sees the connection end when a request is cancelled while it connects."""

import gc
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import anyio
import httpx
import pytest

from wasmllm.connecting import HandshakeGuard
from wasmllm.sandbox import Cancelled, Guest
from wasmllm.wasi.http.outbound import Network, Outbound


@pytest.fixture
def listener():
    gc.disable()  # The collector would close the socket too, some day.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener
    gc.enable()


def accept(listener):
    connection, _ = listener.accept()
    connection.settimeout(10)
    return connection


def test_a_guest_that_is_stopped_in_a_handshake_leaves_no_socket(listener):
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    with ExitStack() as stack, closing(Guest("a", timeout=60)) as guest:
        outbound = Outbound(guest, Network(stack), lambda _: True, allows_self=False)
        answer = stack.enter_context(ThreadPoolExecutor()).submit(
            outbound.fetch, "GET", url, [], b""
        )
        with accept(listener) as connection:
            assert connection.recv(1 << 16)
            guest.cancel("the client left")
            assert isinstance(answer.exception(30), Cancelled)
            assert connection.recv(1) == b""


def test_a_request_that_is_cancelled_as_it_connects_leaves_nothing_in_the_pool(listener):
    async def abandon():
        guard, scope = HandshakeGuard(), anyio.CancelScope()

        async def trace(event, details):
            if event.endswith(".complete"):
                scope.cancel()
            await guard(event, details)

        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncHTTPTransport() as transport:
            with scope:
                request = httpx.Request("GET", url, extensions={"trace": trace})
                await transport.handle_async_request(request)
            assert not transport._pool.connections
            with accept(listener) as connection:
                assert await anyio.to_thread.run_sync(connection.recv, 1) == b""

    anyio.run(abandon, backend_options={"use_uvloop": True})
