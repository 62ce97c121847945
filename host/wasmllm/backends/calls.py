"""The host's end of one request to a worker, or to another machine."""

import threading
from collections.abc import Callable
from typing import Any

from wasmllm.engine.events import READ_AHEAD_TOKENS, Ending, Progress
from wasmllm.errors import InferenceError
from wasmllm.inference import Chunk, Deadline, FinishReason, Outcome, Usage


class Call:
    """A `Generation`; for any other request, a result to wait for. The first ending stands."""

    def __init__(
        self, tenant: str, cancel: Callable[[], None], acknowledge: Callable[[int], None]
    ) -> None:
        self.tenant = tenant
        self._cancel = cancel
        self._acknowledge = acknowledge
        self._changed = threading.Condition(threading.Lock())
        self._chunks: list[Chunk] = []
        self._unacknowledged = 0
        self._usage = Usage()
        self._ending: Ending | None = None

    @property
    def usage(self) -> Usage:
        """So far."""
        return self._usage

    def deliver(self, news: Progress | Ending) -> None:
        with self._changed:
            if self._ending is not None:
                return
            if not isinstance(news, Progress):
                self._ending = news
            else:
                self._usage = news.usage
                if news.chunk is None:
                    return
                self._chunks.append(news.chunk)
            self._changed.notify_all()

    def read(self, deadline: Deadline) -> Chunk | None:
        with self._changed:
            for seconds in deadline.slices():
                if self._changed.wait_for(self._has_news, seconds):
                    break
            chunks, self._chunks = self._chunks, []
        if not chunks:
            if isinstance(self._ending, InferenceError):
                raise self._ending
            return None
        chunk = Chunk.join(chunks)
        self._unacknowledged += len(chunk.tokens)
        if self._unacknowledged >= READ_AHEAD_TOKENS // 4:
            self._acknowledge(self._unacknowledged)
            self._unacknowledged = 0
        return chunk

    def close(self) -> Outcome:
        with self._changed:
            self._chunks.clear()
            if self._ending is None:
                self._ending = Outcome(FinishReason.CANCELLED, self._usage)
            self._changed.notify_all()
        self._cancel()
        if isinstance(self._ending, Outcome):
            return self._ending
        return Outcome(FinishReason.ERROR, self._usage)

    def result(self, deadline: Deadline) -> Any:
        try:
            self.read(deadline)
            return self._ending
        finally:
            self.close()

    def _has_news(self) -> bool:
        return bool(self._chunks) or self._ending is not None
