"""What it takes to run a binary: core modules, and the host's functions around them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wasmllm.sandbox.types import Signature, Type

PREVIEW_1 = "wasi:snapshot/preview1"
"""The name of its declaration under wit/."""
FUNCTION, TABLE, MEMORY, GLOBAL, TAG = range(5)
NUMBERS = {"i": "i32", "I": "i64", "f": "f32", "F": "f64"}


class CoreType(NamedTuple):
    """A core function's type, with a letter of `NUMBERS` for each value, or `?` for any other."""

    parameters: str
    results: str = ""

    def __str__(self) -> str:
        parameters, results = (" ".join(NUMBERS.get(x, x) for x in side) for side in self)
        return f"[{parameters}] -> [{results}]"


class Export(NamedTuple):
    """Of the instance of the plan's module number `instance`."""

    instance: int
    name: str


class Options(NamedTuple):
    memory: Export | None = None
    realloc: Export | None = None
    post_return: Export | None = None
    callback: Export | None = None
    is_async: bool = False


@dataclass(frozen=True)
class Lowered:
    """A function of an interface, as a core module calls it."""

    interface: str
    function: str
    options: Options


@dataclass(frozen=True)
class Builtin:
    """One of the component model's own functions, such as `stream.read`."""

    name: str
    kind: Type | None = None
    options: Options = field(default_factory=Options)
    slot: int = 0
    destructor: Export | None = None


@dataclass(frozen=True)
class Lifted:
    """An exported function. A core module does not say what its `signature` is."""

    function: Export
    options: Options
    signature: Signature | None = None
    is_main: bool = False
    """Whether it is the `_start` of a command, which tells how it went by exiting."""


@dataclass(frozen=True)
class Import:
    module: str
    name: str
    type: CoreType
    target: Lowered | Builtin


@dataclass(frozen=True)
class Plan:
    """The modules are instantiated in order, and import from the earlier ones by `label`."""

    imports: Sequence[Import]
    exports: Mapping[str, Mapping[str, Lifted]]
    types: Mapping[Export, CoreType]
    """Of every function that the host may call."""
    linked: frozenset[int] = frozenset()
    """The instances that others import from."""
    initializer: Export | None = None
    memory: Export | None = None
    """A bare module's, which preview 1 reads and writes."""


def label(instance: int) -> str:
    return f"instance {instance}"
