"""What a guest can be granted. Each module or package here offers one `CAPABILITY`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from wasmllm.calls import Backend
from wasmllm.config.limits import Limits
from wasmllm.sandbox import Guest, Interface
from wasmllm.wasi.filesystem import Directory

if TYPE_CHECKING:
    import httpx

StateKind = Literal["key_value_store", "sqlite_database"]
StateFiles = Mapping[tuple[StateKind, str], Path]
"""The file for each of an app's labels."""


@dataclass(frozen=True, eq=False, repr=False)
class Grants:
    """All that one component may use."""

    models: frozenset[str] = frozenset()
    environment: Mapping[str, str] = field(default_factory=dict)
    files: Directory = field(default_factory=lambda: Directory("/"))
    variables: Mapping[str, str] = field(default_factory=dict)
    key_value_stores: Sequence[str] = ()
    sqlite_databases: Sequence[str] = ()
    allows: Callable[["httpx.URL"], bool] = lambda _: False
    allows_self: bool = False
    """Whether it may send requests to its own app's routes."""


@dataclass(frozen=True)
class AppContext:
    limits: Limits
    backend: Backend
    resources: ExitStack
    """Closed with the app, after its last instance."""
    state_files: StateFiles = field(default_factory=dict)


Prepare = Callable[[Guest, Grants], None]


@dataclass(frozen=True)
class Capability:
    """Its `interfaces` are linked once. `configure` runs for each app, and what that returns runs
    for each instance, by its first call to one of them, and provides all their hosts.
    """

    interfaces: Sequence[Interface]
    configure: Callable[[AppContext], Prepare]
    outlasts_requests: bool = False
    """Whether an instance that is reused keeps its hosts. If not, it is prepared again."""
