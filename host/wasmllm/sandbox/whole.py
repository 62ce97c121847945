"""Runs a component whole, through wasmtime's component API, which copies value by value.

That is the way for those that core/ cannot take apart, and for those on wasmtime's own WASI.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wasmtime import Engine, Store, WasmtimeError
from wasmtime.component import Component, ExportIndex, Linker
from wasmtime.component import Instance as StockInstance

from wasmllm.sandbox import abi, reading, writing
from wasmllm.sandbox.compiler import Compiled
from wasmllm.sandbox.linking import define_imports
from wasmllm.sandbox.program import MAX_TABLES, Enter, Instance, Linkage, Program, explain
from wasmllm.sandbox.types import Signature
from wasmllm.sandbox.versions import family

_SYSTEM_WASI = re.compile(r"wasi:(cli|clocks|filesystem|io|random|sockets)/[a-z-]+@0\.2")


@dataclass(frozen=True)
class _Export:
    index: ExportIndex
    signature: Signature
    write_arguments: writing.Writer


class WholeProgram(Program):
    def __init__(self, engine: Engine, linkage: Linkage, compiled: Compiled[Component]) -> None:
        # It may instantiate a module, and so make its tables, any number of times.
        super().__init__(engine, linkage, compiled.census._replace(tables=MAX_TABLES))
        self._compiled = compiled
        self._linker = Linker(engine)
        self._bound: dict[tuple[str, str], _Export] = {}

        def provided(name: str) -> bool:
            return linkage.system_wasi and bool(_SYSTEM_WASI.fullmatch(family(name)))

        if linkage.system_wasi:
            self._linker.add_wasip2()
        self._reflection = define_imports(self._linker, compiled.code, linkage.offer, provided)
        self.exports = self._reflection.exports
        self.unserved = [
            name
            for name, functions in self._reflection.functions.items()
            if functions and not linkage.offer.serves(name) and not provided(name)
        ]

    def on(self, engine: Engine) -> Program | None:
        compiled = self._compiled.on(engine)
        return WholeProgram(engine, self._linkage, compiled) if compiled else None

    def close(self) -> None:
        self._linker.close()
        self._compiled.code.close()

    def export(self, interface: str, function: str) -> _Export:
        if (interface, function) not in self._bound:
            self.require(interface, function)
        return self._bound[interface, function]

    def _bind(self, name: str, export: tuple[str, str], signature: Signature) -> None:
        self._reflection.check_export(name, export[1], signature)
        component = self._compiled.code
        index = component.get_export_index(name)
        index = component.get_export_index(export[1], index) or index  # It may be a bare function.
        assert index is not None
        write = writing.sequence_writer(signature.parameters)
        self._bound[export] = _Export(index, signature, write)

    def _instantiate(self, store: Store, context: abi.Context) -> Enter:
        instance = self._linker.instantiate(store, self._compiled.code)
        return functools.partial(_Instance, self, store, instance)


@dataclass(frozen=True)
class _Instance(Instance):
    _program: WholeProgram
    _store: Store
    _instance: StockInstance
    _context: abi.Context

    def offers(self, interface: str) -> bool:
        return self._program.exported(interface) is not None

    def call(
        self,
        interface: str,
        function: str,
        *arguments: object,
        on_return: Callable[[Any], object] = lambda _: None,
    ) -> Any:
        export, context = self._program.export(interface, function), self._context
        target = self._instance.get_func(self._store, export.index)
        assert target is not None
        kind, count = export.signature.result, len(export.signature.parameters)
        with abi.values(count + 1) as start:
            export.write_arguments(context, arguments, start)
            result = start + count * abi.VALUE_SIZE
            try:
                context.call(target, start, count, result, kind is not None)
            except WasmtimeError as error:
                raise explain(error, context.guest) from None
            context.guest.transit.settle()
            value = reading.reader(kind)(context, result) if kind else None
        on_return(value)
        return value
