"""What a host and its worker process say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wasmllm.config.models import ModelSettings, Precision
from wasmllm.engine.events import Event
from wasmllm.inference import EmbedRequest, EvaluateRequest, ModelStatus, Request
from wasmllm.store.catalog import ModelSource

HEARTBEAT_SECONDS = 0.5
_QUICK_TOKENS = 16384
_QUICK_CHARACTERS = 256


@dataclass(frozen=True)
class DraftSource:
    source: ModelSource
    precision: Precision


@dataclass(frozen=True)
class Load:
    """The host's first message."""

    source: ModelSource
    settings: ModelSettings
    weights: Mapping[str, float]
    log_level: int
    draft: DraftSource | None = None


@dataclass(frozen=True)
class AdapterSource:
    name: str
    path: Path
    idle_seconds: float


@dataclass(frozen=True)
class Submit:
    number: int
    request: Request[Any]
    adapter: AdapterSource | None = None

    @property
    def is_quick(self) -> bool:
        """Whether it costs less to send and to prepare than it does to wake a thread for that."""
        match self.request:
            case EvaluateRequest(queries=queries):
                return sum(len(query.tokens) for query in queries) <= _QUICK_TOKENS
            case EmbedRequest(texts=[text]):
                return len(text) <= _QUICK_CHARACTERS
        return False


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Acknowledge:
    number: int
    tokens: int


Command = Submit | Cancel | Acknowledge


@dataclass(frozen=True)
class Ready:
    description: str


@dataclass(frozen=True)
class LoadFailed:
    message: str


@dataclass(frozen=True)
class Report:
    events: list[Event]
    stats: ModelStatus


@dataclass(frozen=True)
class Heartbeat:
    step_seconds: float
    """How long the current step has taken so far."""
    parents: tuple[int, ...]
    """The ids of the processes that fork those for large input."""


@dataclass(frozen=True)
class Log:
    level: int
    message: str


Reply = Ready | LoadFailed | Report | Heartbeat | Log
