"""Listening, and stopping gracefully."""

import asyncio
import errno
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from types import FrameType

import anyio
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from wasmllm.config.limits import Limits
from wasmllm.errors import ConfigError
from wasmllm.listening import interpreter
from wasmllm.listening.connection import Connection
from wasmllm.waking import Signal

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 0.25
"""For the last answers to leave, once their requests have been stopped."""
_OPEN_FILES = 65536
_LOOK_SECONDS, _REPEAT_SECONDS = 0.25, 60.0
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Work = Coroutine[None, None, None]
Start = Callable[[Work], None]
"""Runs work that a stopping host treats as it does a request in flight."""


def listen(address: str) -> socket.socket:
    """A socket that listens on `HOST:PORT`, where port 0 takes any free one."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise ConfigError(f"`{address}` is not an address; write HOST:PORT, as in 127.0.0.1:3000")
    host = host.strip("[]") or "127.0.0.1"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, int(port)), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {address}: {cause}; choose another address") from None
    # Accepted sockets inherit this. Without it a response's second write waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(listener: socket.socket) -> str:
    return f"http://{authority(*listener.getsockname()[:2])}"


def own_authority(listener: socket.socket) -> str:
    """Where this process can connect to it."""
    host, port = listener.getsockname()[:2]
    return authority(_LOOPBACK.get(host, host), port)


def serve(
    sites: Mapping[socket.socket, ASGIApp],
    limits: Limits,
    chores: Sequence[Callable[[Start], Work]] = (),
    on_arrival: Callable[[], object] = lambda: None,
) -> None:
    """Serve each app on its socket, and run each chore, until a signal comes.

    `on_arrival` is called as early as can be for each connection, and each request.

    SIGTERM lets the requests in flight finish, for up to `limits.shutdown_timeout_seconds`. Ctrl-C
    stops them at once, and raises KeyboardInterrupt. A request is stopped by cancelling its task,
    once, so it can still send a last answer.
    """
    by_port = {listener.getsockname()[1]: app for listener, app in sites.items()}
    if len(by_port) < len(sites):
        raise ConfigError("two addresses have the same port; give each its own")

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await by_port[scope["server"][1]](scope, receive, send)
        except anyio.get_cancelled_exc_class():
            Connection.of(scope).cut()

    class BoundedConnection(Connection):
        max_head_bytes = limits.headers_kib << 10
        max_stall_seconds = limits.request_timeout_seconds
        announce = staticmethod(on_arrival)

    config = uvicorn.Config(
        dispatch,
        http=BoundedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    _allow_open_files()
    interpreter.tune()
    server = _Server(config, limits.shutdown_timeout_seconds, chores)
    server.run(list(sites))
    if server.interrupted:
        raise KeyboardInterrupt


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, patience: float, chores: Sequence[Callable[[Start], Work]]
    ) -> None:
        super().__init__(config)
        self.interrupted = False
        self._patience = patience
        self._chores = chores
        self._signalled = Signal()

    async def main_loop(self) -> None:
        async with anyio.create_task_group() as chores:
            chores.start_soon(_watch_open_files)
            for chore in self._chores:
                chores.start_soon(chore, self._start)
            await super().main_loop()
            chores.cancel_scope.cancel()

    def _start(self, work: Work) -> None:
        self.server_state.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.server_state.tasks.discard)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, does not raise the signal again, which would skip all clean-up."""
        self.interrupted |= sig == signal.SIGINT
        if self.interrupted or self.should_exit:
            self._patience = 0
        self.should_exit = True
        self._signalled.notify()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks and self._patience:
            logger.info("Stopping, once the requests in flight have finished")
        async with anyio.create_task_group() as impatience:
            impatience.start_soon(self._stop_stragglers)
            await super().shutdown(sockets)
            impatience.cancel_scope.cancel()

    async def _stop_stragglers(self) -> None:
        with anyio.move_on_after(self._patience):
            await self._signalled.until(lambda: not self._patience)
        for task in self.server_state.tasks:
            task.cancel()
        await anyio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _watch_open_files() -> None:
    """With none left, the event loop resets each new connection and says nothing."""
    while True:
        await anyio.sleep(_LOOK_SECONDS)
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                logger.error(
                    "no file descriptors are left of %d, so new connections are reset; raise the "
                    "limit (`ulimit -n`), or bound connections in a proxy",
                    resource.getrlimit(resource.RLIMIT_NOFILE)[0],
                )
                await anyio.sleep(_REPEAT_SECONDS)


def _allow_open_files() -> None:
    """The usual soft limit of 1,024 is less than the connections of a busy host."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
