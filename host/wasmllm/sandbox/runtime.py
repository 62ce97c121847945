"""The host's own engine, and the way from a file to a program on it."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from wasmtime import Engine, Module
from wasmtime.component import Component

from wasmllm.errors import ComponentError
from wasmllm.machine import usable_cores
from wasmllm.sandbox import compiler
from wasmllm.sandbox.binary import CORE_MODULE, MAGIC, Malformed, Unsupported
from wasmllm.sandbox.core import CoreProgram, plan_module, take_apart
from wasmllm.sandbox.interface import Interface, Offer
from wasmllm.sandbox.processor import SLICE_SECONDS, Processor
from wasmllm.sandbox.program import Linkage, Program
from wasmllm.sandbox.whole import WholeProgram

EPOCH_SECONDS = 0.05
"""How often a computing guest is asked whether it should stop."""

_WHAT_WORKS = "wasmllm runs components of WASI 0.2 and 0.3, and core modules of WASI preview 1"


class Sandbox:
    """An engine, the cores that its guests share, and the clock that lets it interrupt them."""

    def __init__(self) -> None:
        self.engine = compiler.new_engine()
        self.pooling_engines: list[Engine] = []
        self.processor = Processor(usable_cores(logical=True))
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

    def load(
        self,
        path: Path,
        interfaces: Iterable[Interface],
        *,
        name: str | None = None,
        system_wasi: bool = False,
        whole: bool = False,
    ) -> Program:
        """`system_wasi` links wasmtime's own WASI, whose resources cannot mix with Python's.

        A component is taken apart if it can be, unless it gets that WASI or is wanted `whole`.
        """
        linkage = Linkage(name or str(path), Offer(interfaces), system_wasi)
        content = compiler.read(path, linkage.name)
        if not content.startswith(MAGIC):
            raise ComponentError(f"{linkage.name} is not a WebAssembly file; {_WHAT_WORKS}")
        is_module = content.startswith(CORE_MODULE)
        try:
            if is_module:
                modules = compiler.compile_all(self.engine, Module, [content], linkage.name)
                return CoreProgram(self.engine, linkage, modules, plan_module(content, linkage))
            return self._component(content, linkage, whole or system_wasi)
        except Malformed as error:
            kind = "module" if is_module else "component"
            raise ComponentError(
                f"{linkage.name} is not a valid {kind} ({error}); {_WHAT_WORKS}"
            ) from None
        except ComponentError as error:
            raise ComponentError(f"cannot load {linkage.name}: {error}") from None

    def _component(self, content: bytes, linkage: Linkage, whole: bool) -> Program:
        obstacle = "only `wasmllm up` serves those"
        if not whole:
            compiler.validate(content)
            try:
                binaries, plan = take_apart(content, linkage.offer)
            except Unsupported as error:
                obstacle = f"{error}, which only a component of WASI 0.2 may; build it without that"
            else:
                modules = compiler.compile_all(self.engine, Module, binaries, linkage.name)
                return CoreProgram(self.engine, linkage, modules, plan)
        try:
            [compiled] = compiler.compile_all(self.engine, Component, [content], linkage.name)
        except Malformed as error:
            if "async" not in str(error):  # This engine lacks the feature, and says so.
                raise
            raise ComponentError(f"it is a WASI 0.3 component, and {obstacle}") from None
        return WholeProgram(self.engine, linkage, compiled)

    def _tick(self) -> None:
        while not self._closed.wait(SLICE_SECONDS if self.processor.is_shared else EPOCH_SECONDS):
            with self._ticking:
                for engine in (self.engine, *self.pooling_engines):
                    engine.increment_epoch()
