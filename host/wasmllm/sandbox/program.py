"""What the two ways of running a guest have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from wasmtime import Engine, ExitTrap, Store, WasiConfig, WasmtimeError

from wasmllm.config.limits import Limits
from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, wit
from wasmllm.sandbox.binary import Census
from wasmllm.sandbox.gauge import Gauge
from wasmllm.sandbox.guest import Exit, Guest, Trap
from wasmllm.sandbox.interface import Offer
from wasmllm.sandbox.linking import attach
from wasmllm.sandbox.types import Signature
from wasmllm.sandbox.versions import lineage

MAX_CORE_INSTANCES = 2000
MAX_TABLES = 64
MAX_TABLE_ELEMENTS = 200_000
MAX_SPARE_BYTES = 64 << 20
"""Where apps have a limit on memory. A spare is charged to nobody until a guest takes it."""

_START_AHEAD_SECONDS = 1.0
_INSTANCE_BYTES = 1 << 20
"""Its thread's stack, of which wasm may use half a MiB, and the host's objects for a request."""


@dataclass(frozen=True)
class Process:
    """What wasmtime's own WASI gives a command, beside the host's stdio."""

    arguments: Sequence[str]
    environment: Mapping[str, str]


class Instance(ABC):
    @abstractmethod
    def offers(self, interface: str) -> bool:
        """Whether it exports a compatible version."""

    @abstractmethod
    def call(
        self,
        interface: str,
        function: str,
        *arguments: object,
        on_return: Callable[[Any], object] = lambda _: None,
    ) -> Any:
        """Raises `Trap`, `Exit`, or whatever one of this guest's host calls raised.

        An async function may work on after it has given its result: `on_return` gets that at once.
        """


Enter = Callable[[abi.Context], Instance]
"""Hands an instance that has started to the guest that will use it."""


@dataclass(frozen=True)
class Spare:
    """An instance that no guest has used yet."""

    store: Store
    enter: Enter


@dataclass(frozen=True)
class Linkage:
    """What a binary is loaded with."""

    name: str
    """For messages."""
    offer: Offer
    system_wasi: bool


class Program(ABC):
    """A linked guest. Any number of threads may instantiate it at once."""

    def __init__(self, engine: Engine, linkage: Linkage, census: Census) -> None:
        self.memories = max(1, census.memories)
        self._census = census
        self.exports: list[str] = []
        self.unserved: list[str] = []
        """The imported interfaces whose functions trap."""
        self._engine = engine
        self._linkage = linkage

    def exported(self, interface: str) -> str | None:
        """The name under which it exports a compatible version of `interface`."""
        return next((name for name in self.exports if lineage(name) == lineage(interface)), None)

    def require(self, interface: str, function: str, signature: Signature | None = None) -> None:
        """Check that a compatible version of `function` is exported, with its type under wit/."""
        signature = signature or wit.declarations()[interface].functions[function]()
        if (name := self.exported(interface)) is None:
            raise self._lacks([interface])
        try:
            self._bind(name, (interface, function), signature)
        except ComponentError as error:
            raise ComponentError(f"cannot load {self._linkage.name}: {error}") from None

    def require_any(self, exports: Sequence[tuple[str, str]]) -> None:
        """As `require`, for the first of them that it has."""
        for interface, function in exports:
            if self.exported(interface):
                return self.require(interface, function)
        raise self._lacks(interface for interface, _ in exports)

    @contextmanager
    def instantiate(
        self, guest: Guest, process: Process | None = None, spare: Spare | None = None
    ) -> Iterator[Instance]:
        """A fresh instance. Leaving the block frees it and closes `guest`, whatever it did."""
        store = spare.store if spare else Store(self._engine)
        # Its memory is charged until the store has given it back, which is after the guest closes.
        with ExitStack() as charges, store, attach(store, guest) as context:
            if guest.ledger.memory.is_limited:
                guest.gauge = Gauge(guest.ledger.memory, lambda: self._size(context))
                charges.callback(guest.gauge.close)
            instance = (spare.enter if spare else self._start(store, context, process))(context)
            if guest.gauge:
                guest.gauge.weigh()
            yield instance

    def start_ahead(self, limits: Limits) -> Spare | None:
        """None if it calls the host, or computes at length, as it starts: that needs its guest."""
        store, nobody = Store(self._engine), Guest("", limits, _START_AHEAD_SECONDS)
        with attach(store, nobody) as context:
            try:
                spare = Spare(store, self._start(store, context, None))
                is_large = limits.app_memory_mib and self._size(context) > MAX_SPARE_BYTES
                return None if nobody.handles or is_large else spare
            except (ComponentError, Exit) as error:
                if nobody.failure is None:
                    raise ComponentError(f"cannot start {self._linkage.name}: {error}") from None
        return None

    @abstractmethod
    def on(self, engine: Engine) -> "Program | None":
        """The same program on another engine, if that takes it without compiling."""

    @abstractmethod
    def close(self) -> None:
        """Unmaps its code, once its instances have ended."""

    @abstractmethod
    def _bind(self, name: str, export: tuple[str, str], signature: Signature) -> None:
        """Make `export` callable, as the function of the exported interface `name`."""

    @abstractmethod
    def _instantiate(self, store: Store, context: abi.Context) -> Enter: ...

    def _memory_sizes(self, context: abi.Context) -> Collection[int]:
        """Of those that the host can see."""
        return ()

    def _size(self, context: abi.Context) -> int:
        """The most that an instance holds. What the host cannot see counts as fully grown."""
        census, seen = self._census, self._memory_sizes(context)
        unseen = census.memories - len(seen) + census.has_heap
        allowance = (context.guest.limits.instance_memory_mib << 20) // self.memories
        tables = census.tables * MAX_TABLE_ELEMENTS * 8
        return sum(seen) + unseen * allowance + tables + _INSTANCE_BYTES

    def _start(self, store: Store, context: abi.Context, process: Process | None) -> Enter:
        # Wasmtime limits each memory by itself, so a guest's memories share the allowance.
        store.set_limits(
            memory_size=(context.guest.limits.instance_memory_mib << 20) // self.memories,
            memories=self.memories,
            instances=MAX_CORE_INSTANCES,
            tables=MAX_TABLES,
            table_elements=MAX_TABLE_ELEMENTS,
        )
        abi.check_guest_each_epoch(store)
        if self._linkage.system_wasi:
            store.set_wasi(_wasi_config(process or Process([], {})))
        try:
            return self._instantiate(store, context)
        except WasmtimeError as error:
            raise explain(error, context.guest) from None

    def _lacks(self, interfaces: Iterable[str]) -> ComponentError:
        others = ", ".join(self.exports) or "no other interface"
        return ComponentError(
            f"cannot load {self._linkage.name}: it does not export "
            f"{' or '.join(map(lineage, interfaces))}, but {others}; "
            "`wasmllm run` runs wasi:cli/run@0.2, as does a route with the `wagi` executor, "
            "any other route needs an HTTP handler, and a cron trigger a cron handler"
        )


def _wasi_config(process: Process) -> WasiConfig:
    config = WasiConfig()
    config.argv = list(map(_unicode, process.arguments))
    config.env = [(_unicode(name), _unicode(value)) for name, value in process.environment.items()]
    config.inherit_stdin()
    config.inherit_stdout()
    config.inherit_stderr()
    return config


def _unicode(text: str) -> str:
    """A command line can hold bytes that are not UTF-8; a WIT string cannot."""
    return text.encode(errors="replace").decode()


def explain(error: WasmtimeError, guest: Guest) -> BaseException:
    """What to raise for a call into `guest` that failed."""
    if guest.failure is not None:
        return guest.failure
    if isinstance(error, ExitTrap):
        return Exit(error.code)
    cause = abi.cause_of(error)
    if "exceeds memory limits" in cause:
        cause += f"; `limits.instance_memory_mib` is {guest.limits.instance_memory_mib}"
    elif "fuel allocated for hostcalls" in cause:
        cause = (
            "it passed more than wasmtime copies in one call (2.5 MiB of bytes); send it in parts"
        )
    elif "`unreachable`" in cause:
        cause = "it crashed (`unreachable`); its own output may say why"
    return Trap(cause)
