"""All that the server needs to know of an app."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from wasmllm.sandbox import Guest, Interface


@dataclass(frozen=True, eq=False)
class Handler:
    """A component that answers requests, and what it was granted."""

    name: str
    source: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Path] = field(default_factory=dict)
    """Every file that it can read, by its absolute path in the guest."""
    allows: Callable[[httpx.URL], bool] = lambda _: False
    allows_self: bool = False
    """Whether it may send requests to its own app's routes."""
    interfaces: Sequence[Interface] = ()
    """What it may import beside WASI."""
    provide: Callable[[Guest], object] = lambda _: None
    """Gives a fresh guest the hosts of `interfaces`; runs on the guest's thread."""


@dataclass(frozen=True)
class StaticResponse:
    status: int
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""


@dataclass(frozen=True)
class Route:
    pattern: str
    target: Handler | StaticResponse


@dataclass(frozen=True, eq=False)
class App:
    name: str
    routes: Sequence[Route]
    base: str = "/"

    @property
    def label(self) -> str:
        """The name as the first part of a host name."""
        label = re.sub(r"[\W_]+", "-", self.name.lower()).strip("-") or "app"
        return label if label.isascii() else f"xn--{label.encode('punycode').decode()}"
