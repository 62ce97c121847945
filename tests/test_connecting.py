"""A server sees the connection end when a request is cancelled in its TLS handshake."""

import gc
import socket

import anyio
import httpx

from wasmllm.connecting import HandshakeGuard


async def abandon_a_handshake(listener):
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    request = httpx.Request("GET", url, extensions={"trace": HandshakeGuard()})
    async with httpx.AsyncHTTPTransport() as transport:
        async with anyio.create_task_group() as group:
            group.start_soon(transport.handle_async_request, request)
            await anyio.wait_readable(listener)
            connection, _ = listener.accept()
            await anyio.wait_readable(connection)
            assert connection.recv(1 << 16)
            group.cancel_scope.cancel()
        with connection, anyio.fail_after(10):
            await anyio.wait_readable(connection)
            return connection.recv(1)


def test_the_socket_closes_without_the_collector():
    gc.disable()
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            rest = anyio.run(abandon_a_handshake, listener, backend_options={"use_uvloop": True})
    finally:
        gc.enable()
    assert rest == b""
