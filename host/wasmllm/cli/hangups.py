"""SIGHUP, which asks `up` to reload."""

import os
import signal

from wasmllm.waking import Signal


class Hangups:
    """Any number that come before the next `take` count as one."""

    def __init__(self) -> None:
        self._has_come = False
        self._changed = Signal()
        self._had_terminal = os.isatty(2)
        signal.signal(signal.SIGHUP, self._handle)

    async def wait(self) -> None:
        await self._changed.until(lambda: self._has_come)

    def take(self) -> bool:
        if has_come := self._has_come:
            self._has_come = False
        return has_come

    def _handle(self, *_: object) -> None:
        if self._had_terminal and not os.isatty(2):  # Or closing a window would leave it serving.
            signal.raise_signal(signal.SIGTERM)
        else:
            self._has_come = True
            self._changed.notify()
