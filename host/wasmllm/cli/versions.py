"""One version of a host's apps after another, with no moment between them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import anyio

from wasmllm.apps.host import App, Host
from wasmllm.apps.watching import Watch
from wasmllm.cli.app_source import Version
from wasmllm.cli.hangups import Hangups
from wasmllm.errors import WasmllmError
from wasmllm.waking import Signal

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOOK_SECONDS = 0.1
_MAX_CLOSING = 64


class Versions:
    """`switch` gives new work to a version from then on. `count` is given each reload's outcome."""

    def __init__(
        self,
        host: Host,
        switch: Callable[[Version, Sequence[App]], object],
        count: Callable[[str], object],
    ) -> None:
        self._host, self._switch, self._count = host, switch, count
        self._opening = ThreadPoolExecutor(1, "wasmllm-reload")
        # Each waits for its own requests, of which one may be slow.
        self._closing = ThreadPoolExecutor(_MAX_CLOSING, "wasmllm-retire")
        self._open: list[ExitStack] = []
        """The version that serves, and for a moment the next."""

    def open(self, version: Version) -> list[App]:
        stack = ExitStack()
        apps = stack.enter_context(self._host.open(version.deployment))
        self._open.append(stack)
        return apps

    async def follow(
        self, read: Callable[[], Version], hangups: Hangups, watch: Watch | None
    ) -> None:
        """Reloads for each signal or edit, until it is cancelled. `read` may block."""
        while True:
            with anyio.move_on_after(_LOOK_SECONDS if watch else None):
                await hangups.wait()
            if hangups.take() or (watch and await self._on_thread(watch.has_changed)):
                await self._reload(read)

    def close(self) -> None:
        """Blocks until a reload under way, and all that the versions run, have ended."""
        self._opening.shutdown()
        while self._open:
            self._open.pop().close()
        self._closing.shutdown()

    async def _reload(self, read: Callable[[], Version]) -> None:
        try:
            version = await self._on_thread(read)
            apps = await self._on_thread(partial(self.open, version))
        except Exception as error:
            lines = str(error).splitlines() if isinstance(error, WasmllmError) else []
            for line in lines:  # It may hold a build's traceback.
                logger.error("%s", line)
            foreign = None if lines else error
            logger.error("the reload failed, so the last version goes on", exc_info=foreign)
            self._count("failed")
            return
        self._switch(version, apps)
        self._closing.submit(_retire, self._open.pop(0))
        self._count("ok")
        logger.info("Reloaded")

    async def _on_thread(self, work: Callable[[], T]) -> T:
        """Our own, since `close` must wait for it even if this wait was cancelled."""
        future, ended = self._opening.submit(work), Signal()
        future.add_done_callback(lambda _: ended.notify())
        await ended.until(future.done)
        return future.result()


def _retire(version: ExitStack) -> None:
    try:
        version.close()
    except Exception:
        logger.exception("could not close the last version")
