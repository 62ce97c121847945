"""A body on its way between a guest's thread and the event loop, in either direction."""

import logging
import threading
from collections.abc import AsyncIterator

from wasmllm.sandbox import Guest
from wasmllm.waking import Signal
from wasmllm.wasi.http.errors import HttpError

logger = logging.getLogger(__name__)

CAPACITY = 256 << 10


class Pipe:
    """A bounded buffer: a slow reader holds up its own writer, and nothing else."""

    def __init__(self, guest: Guest) -> None:
        self.ended = False
        self.error: HttpError | None = None
        """Why the body is incomplete; what was written before can still be read."""
        self.abandoned = False
        self.changed = Signal()
        self._guest = guest
        self._buffer = bytearray()
        self._charge = guest.charge()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._buffer)

    def room(self) -> int:
        return max(0, CAPACITY - len(self))

    def readable(self) -> bool:
        return self.ended or len(self) > 0

    def exhausted(self) -> bool:
        return self.ended and len(self) == 0

    def put(self, data: bytes | memoryview) -> None:
        with self._lock:
            if not self.abandoned:
                self._charge.resize(len(self) + len(data))
                self._buffer += data
        self._notify()

    def take(self, size: int) -> bytes:
        with self._lock:
            data = memoryview(self._buffer)[:size].tobytes()
            del self._buffer[:size]
            self._charge.resize(len(self))
        self._notify()
        return data

    def end(self, error: HttpError | None = None) -> None:
        """Only the first ending counts."""
        if not self.ended:
            self.error = error
            self.ended = True
            self._notify()

    def overflow(self, case: str, written: int) -> HttpError:
        """Ends a body that the guest made too long. WASI's error cannot name the limit."""
        if written > self._guest.limits.response_body_mib << 20:
            logger.warning(
                "%s wrote too large a body; send less, or raise `limits.response_body_mib`",
                self._guest.name,
            )
        self.end(error := HttpError(case, written))
        return error

    def abandon(self) -> None:
        """The reader has gone: what is written from now on is thrown away."""
        self.abandoned = True
        self.take(len(self))

    async def send(self, data: bytes) -> None:
        await self.changed.until(self.room)
        self.put(data)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            await self.changed.until(self.readable)
            if self.exhausted():
                break
            yield self.take(CAPACITY)
        if self.error:
            raise HttpError(*self.error.code)

    def _notify(self) -> None:
        self._guest.wake()
        self.changed.notify()
