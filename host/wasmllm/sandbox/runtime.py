"""The host's own engine, and components and instances on it."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from wasmtime import Engine, ExitTrap, Store, WasiConfig, WasmtimeError
from wasmtime.component import ExportIndex, Linker
from wasmtime.component import Instance as StockInstance

from wasmllm.config.limits import Limits
from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, reading, wit, writing
from wasmllm.sandbox.compiler import Compiled, compile_component, new_engine
from wasmllm.sandbox.guest import Exit, Guest
from wasmllm.sandbox.interface import Interface
from wasmllm.sandbox.linking import attach, define_imports
from wasmllm.sandbox.reflection import family
from wasmllm.sandbox.types import Signature

EPOCH_SECONDS = 0.05
"""How often a computing guest is asked whether it should stop."""
MAX_CORE_INSTANCES = 2000
MAX_TABLES = 64
MAX_TABLE_ELEMENTS = 200_000

_START_AHEAD_SECONDS = 1.0
_SYSTEM_WASI = re.compile(r"wasi:(cli|clocks|filesystem|io|random|sockets)/[a-z-]+@0\.2")


class Trap(ComponentError):
    """The guest crashed."""


@dataclass(frozen=True)
class Process:
    """What wasmtime's own WASI gives a command, beside the host's stdio."""

    arguments: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Spare:
    """An instance that no guest has used yet."""

    store: Store
    instance: StockInstance


@dataclass(frozen=True)
class _Export:
    index: ExportIndex
    signature: Signature
    write_arguments: writing.Writer


class Sandbox:
    """An engine, and the clock that lets it interrupt guests."""

    def __init__(self) -> None:
        self.engine = new_engine()
        self.pooling_engines: list[Engine] = []
        self._ticking = threading.Lock()
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._tick, name="wasmllm-epoch", daemon=True)
        self._clock.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._clock.join()

    def close_pool(self, engine: Engine) -> None:
        with self._ticking, engine:
            self.pooling_engines.remove(engine)

    def compile(self, path: Path) -> Compiled:
        return compile_component(self.engine, path)

    def load(
        self, path: Path, interfaces: Iterable[Interface], *, system_wasi: bool = False
    ) -> "Program":
        """`system_wasi` links wasmtime's own WASI, whose resources cannot mix with Python's."""
        compiled = self.compile(path)
        try:
            return Program(self.engine, path, compiled, interfaces, system_wasi)
        except ComponentError as error:
            raise ComponentError(f"cannot load {path}: {error}") from None

    def _tick(self) -> None:
        while not self._closed.wait(EPOCH_SECONDS):
            with self._ticking:
                for engine in (self.engine, *self.pooling_engines):
                    engine.increment_epoch()


class Program:
    """A linked component. Any number of threads may instantiate it at once."""

    def __init__(
        self,
        engine: Engine,
        path: Path,
        compiled: Compiled,
        interfaces: Iterable[Interface],
        system_wasi: bool,
    ) -> None:
        self.path = path
        self.compiled = compiled
        self._linker = Linker(engine)
        self._system_wasi = system_wasi
        self._exports: dict[tuple[str, str], _Export] = {}
        self._interfaces = interfaces = list(interfaces)

        def provided(name: str) -> bool:
            return system_wasi and bool(_SYSTEM_WASI.fullmatch(family(name)))

        if system_wasi:
            self._linker.add_wasip2()
        self._reflection = define_imports(self._linker, compiled.component, interfaces, provided)
        served = {family(interface.name) for interface in interfaces}
        self.unserved = [
            name
            for name, functions in self._reflection.functions.items()
            if functions and family(name) not in served and not provided(name)
        ]
        """The imported interfaces whose functions trap."""

    @property
    def exports(self) -> list[str]:
        return self._reflection.exports

    def require(self, interface: str, function: str, signature: Signature | None = None) -> None:
        """Check that a compatible version of `function` is exported, with its type under wit/."""
        signature = signature or wit.declarations()[interface].functions[function]()
        name = next((name for name in self.exports if family(name) == family(interface)), None)
        try:
            if name is None:
                raise ComponentError(
                    f"it does not export {family(interface)}, but "
                    f"{', '.join(self.exports) or 'nothing'}; `wasmllm run` runs wasi:cli/run@0.2, "
                    "and `wasmllm up` serves wasi:http/incoming-handler@0.2"
                )
            self._reflection.check_export(name, function, signature)
        except ComponentError as error:
            raise ComponentError(f"cannot load {self.path}: {error}") from None
        component = self.compiled.component
        index = component.get_export_index(function, component.get_export_index(name))
        assert index is not None
        write = writing.sequence_writer(signature.parameters)
        self._exports[interface, function] = _Export(index, signature, write)

    @contextmanager
    def instantiate(
        self, guest: Guest, process: Process | None = None, spare: Spare | None = None
    ) -> Iterator["Instance"]:
        """A fresh instance. Leaving the block frees it and closes `guest`, whatever it did."""
        store = spare.store if spare else Store(self._linker.engine)
        with store, attach(store, guest) as context:
            instance = spare.instance if spare else self._start(store, guest, process)
            yield Instance(store, instance, context, self._export)

    def start_ahead(self, limits: Limits) -> Spare | None:
        """None if it calls the host, or computes at length, as it starts: that needs its guest."""
        store, nobody = Store(self._linker.engine), Guest("", limits, _START_AHEAD_SECONDS)
        with attach(store, nobody):
            try:
                return Spare(store, self._start(store, nobody, None))
            except ComponentError as error:
                if nobody.failure is None:
                    raise ComponentError(f"cannot start {self.path}: {error}") from None
        return None

    def on(self, engine: Engine) -> "Program | None":
        """The same program on another engine, if that takes it without compiling."""
        if compiled := self.compiled.on(engine):
            return Program(engine, self.path, compiled, self._interfaces, self._system_wasi)
        return None

    def close(self) -> None:
        """Unmaps its code, once its instances have ended."""
        self._linker.close()
        self.compiled.component.close()

    def _start(self, store: Store, guest: Guest, process: Process | None) -> StockInstance:
        # Wasmtime limits each memory by itself, so a component's memories share the allowance.
        memories = max(1, self.compiled.memories)
        store.set_limits(
            memory_size=(guest.limits.instance_memory_mib << 20) // memories,
            memories=memories,
            instances=MAX_CORE_INSTANCES,
            tables=MAX_TABLES,
            table_elements=MAX_TABLE_ELEMENTS,
        )
        abi.check_guest_each_epoch(store)
        if self._system_wasi:
            store.set_wasi(_wasi_config(process or Process([self.path.name], {})))
        try:
            return self._linker.instantiate(store, self.compiled.component)
        except WasmtimeError as error:
            raise _explain(error, guest) from None

    def _export(self, interface: str, function: str) -> _Export:
        if (interface, function) not in self._exports:
            self.require(interface, function)
        return self._exports[interface, function]


@dataclass(frozen=True)
class Instance:
    _store: Store
    _instance: StockInstance
    _context: abi.Context
    _export: Callable[[str, str], _Export]

    def call(self, interface: str, function: str, *arguments: object) -> Any:
        """Raises `Trap`, `Exit`, or whatever one of this guest's host calls raised."""
        export = self._export(interface, function)
        target = self._instance.get_func(self._store, export.index)
        assert target is not None
        kind, count = export.signature.result, len(export.signature.parameters)
        with abi.values(count + 1) as start:
            export.write_arguments(self._context, arguments, start)
            result = start + count * abi.VALUE_SIZE
            try:
                self._context.call(target, start, count, result, kind is not None)
            except WasmtimeError as error:
                raise _explain(error, self._context.guest) from None
            return reading.reader(kind)(self._context, result) if kind else None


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


def _explain(error: WasmtimeError, guest: Guest) -> BaseException:
    if guest.failure is not None:
        return guest.failure
    if isinstance(error, ExitTrap):
        return Exit(error.code)
    causes = str(error).rpartition("Caused by:")[2]
    cause = ": ".join(re.sub(r"^\d+: ", "", line.strip()) for line in causes.strip().splitlines())
    if "exceeds memory limits" in cause:
        cause += f"; `limits.instance_memory_mib` is {guest.limits.instance_memory_mib}"
    elif "fuel allocated for hostcalls" in cause:
        cause = (
            "it passed more than wasmtime copies in one call (2.5 MiB of bytes); send it in parts"
        )
    elif "`unreachable`" in cause:
        cause = "it crashed (`unreachable`); its own output may say why"
    return Trap(cause)
