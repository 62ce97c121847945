"""What an engine takes and tells, whichever kind of model it runs."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from wasmllm.inference import READ_AHEAD_TOKENS as READ_AHEAD_TOKENS
from wasmllm.inference import Ending as Ending
from wasmllm.inference import Progress as Progress
from wasmllm.inference import Request

Work = Request[Any]
Event = tuple[int, Progress | Ending]
"""A request's number, and its news."""


@dataclass(frozen=True)
class EngineStats:
    running: int = 0
    queued: int = 0
    batch_size: int = 0
    kv_pages_used: int = 0
    kv_pages_total: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


Prepared = TypeVar("Prepared")


class Engine(Protocol[Prepared]):
    """`prepare` may be slow and runs on any thread; all the rest runs on the loop's thread."""

    def prepare(self, number: int, request: Work) -> Prepared:
        """Check and tokenise a request, or raise `InferenceError`."""

    def add(self, prepared: Prepared) -> list[Event]: ...

    def cancel(self, number: int) -> None:
        """Forget a request, if it has not ended."""

    def acknowledge(self, number: int, tokens: int) -> None:
        """The reader has taken this many more of a generation's tokens."""

    @property
    def has_work(self) -> bool: ...

    def step(self) -> list[Event]: ...

    @property
    def stats(self) -> EngineStats: ...
