"""The one way to ask a model: submit a request to a back end, and read the call that it gives."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Generic, Protocol, cast

import anyio

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    READ_AHEAD_TOKENS,
    Chunk,
    Completion,
    Ending,
    FinishReason,
    ModelStatus,
    Outcome,
    Progress,
    Request,
    Result,
    Usage,
)
from wasmllm.waking import Signal

READ_AHEAD_CHUNKS = 1024
"""For a back end that cannot count tokens, and whose server should seldom be kept waiting."""


class Deadline:
    """When a caller stops waiting. Any thread may cut it short, as when a client has left."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._expires = time.monotonic() + seconds
        self._wakers: list[Callable[[], None]] = []

    def remaining(self) -> float:
        return max(0.0, self._expires - time.monotonic())

    def expire(self) -> None:
        self._expires = 0.0
        for wake in tuple(self._wakers):
            wake()

    @property
    def was_cut_short(self) -> bool:
        return not self._expires

    @contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        self._wakers.append(wake)
        try:
            yield
        finally:
            self._wakers.remove(wake)


class Call(Generic[Result]):
    """A request in progress. A back end delivers to it, one reader reads, and anyone may close it.

    Only a generation has chunks. A call closes itself when its reader comes to its end.
    """

    def __init__(self, acknowledge: Callable[[int], None] = lambda tokens: None) -> None:
        self.usage = Usage()
        """So far."""
        self.first_chunk_at: float | None = None
        self.error: ErrorKind | None = None
        """Why it failed. That is `timed-out` if its reader's last wait ran its whole time."""
        self._acknowledge = acknowledge
        self._unacknowledged = 0
        self._changed = threading.Condition(threading.Lock())
        self._signal = Signal()
        self._chunks: list[Chunk] = []
        self._ending: Ending | None = None
        self._listeners: list[Callable[[Outcome], None]] = []
        self.on_news: Callable[[], None] = lambda: None
        """For a reader that waits for other things too. Called when `has_news` may have changed."""

    @property
    def has_news(self) -> bool:
        """Whether a read would return at once."""
        return bool(self._chunks) or self._ending is not None

    def listen(self, listener: Callable[[Outcome], None]) -> None:
        """Before the call is handed on. It is told once, by the thread that closes the call."""
        self._listeners.append(listener)

    def deliver(self, news: Progress | Ending) -> None:
        """The first ending stands."""
        with self._changed:
            if self._ending is not None:
                return
            self.usage = getattr(news, "usage", self.usage)
            if not isinstance(news, Progress):
                self._ending = news
            elif news.chunk is None:
                return
            else:
                self._chunks.append(news.chunk)
                self.first_chunk_at = self.first_chunk_at or time.monotonic()
        self._wake()

    async def adeliver(self, progress: Progress) -> None:
        """And then wait, while the reader is far behind."""
        self.deliver(progress)
        await self._signal.until(lambda: len(self._chunks) < READ_AHEAD_CHUNKS)

    def read(self, deadline: Deadline) -> Chunk | None:
        """Wait for more, or return None at the end.

        Raises `InferenceError`. If the deadline passes, the work goes on and may be read again.
        """
        with deadline.waking(self._wake), self._changed:
            seconds = min(deadline.remaining(), threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: self._is_ready(deadline), seconds)
        return self._take(deadline)

    async def aread(self, deadline: Deadline) -> Chunk | None:
        with deadline.waking(self._wake), anyio.move_on_after(deadline.remaining()):
            await self._signal.until(lambda: self._is_ready(deadline))
        return self._take(deadline)

    def result(self, deadline: Deadline) -> Result:
        """Wait for the end, past any chunks, and close the call whatever happens."""
        drain(self, deadline)
        return cast(Result, self._ending)

    async def aresult(self, deadline: Deadline) -> Result:
        await adrain(self, deadline)
        return cast(Result, self._ending)

    def close(self) -> Outcome:
        """Stop the work if it still runs, without waiting, and return its one outcome."""
        with self._changed:
            self._chunks.clear()
            if self._ending is None:
                self._ending = Outcome(FinishReason.CANCELLED, self.usage)
            listeners, self._listeners = self._listeners, []
        self._wake()
        if isinstance(ending := self._ending, InferenceError):
            self.error, outcome = ending.kind, Outcome(FinishReason.ERROR, self.usage)
        else:
            outcome = (
                ending if isinstance(ending, Outcome) else Outcome(FinishReason.STOP, self.usage)
            )
        for listener in listeners:
            listener(outcome)
        return outcome

    def _is_ready(self, deadline: Deadline) -> bool:
        return self.has_news or deadline.was_cut_short

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
        self._signal.notify()
        self.on_news()

    def _take(self, deadline: Deadline) -> Chunk | None:
        with self._changed:
            chunks, self._chunks, ending = self._chunks, [], self._ending
        self.error = None
        if len(chunks) >= READ_AHEAD_CHUNKS:
            self._signal.notify()
        if chunks:
            chunk = Chunk.join(chunks)
            self._unacknowledged += len(chunk.tokens)
            if self._unacknowledged >= READ_AHEAD_TOKENS // 4:
                self._acknowledge(self._unacknowledged)
                self._unacknowledged = 0
            return chunk
        if ending is None:
            self.error = None if deadline.was_cut_short else ErrorKind.TIMED_OUT
            raise InferenceError(
                ErrorKind.TIMED_OUT,
                "the model did not answer in time; ask for less, or allow the request more time",
            )
        self.close()
        if isinstance(ending, InferenceError):
            raise ending
        return None


def drain(call: Call[Result], deadline: Deadline) -> Completion:
    """Read a call to its end, and close it whatever happens."""
    with closing(call):
        chunks = list(iter(lambda: call.read(deadline), None))
    return Completion.of(chunks, call.close())


async def adrain(call: Call[Result], deadline: Deadline) -> Completion:
    chunks = []
    with closing(call):
        while (chunk := await call.aread(deadline)) is not None:
            chunks.append(chunk)
    return Completion.of(chunks, call.close())


class Backend(Protocol):
    """Models by name. Safe to call from many threads; every failure is an `InferenceError`."""

    def submit(self, request: Request[Result]) -> Call[Result]:
        """Start, without waiting. A refusal comes from here or from the first read."""

    def models(self) -> list[str]:
        """The names that can be asked for, as far as they are known without a network call."""

    def status(self) -> list[ModelStatus]: ...

    def close(self) -> None:
        """Fail what is in flight and release every process and connection."""
