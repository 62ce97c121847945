"""A plan, linked to the host's interfaces."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from wasmtime import Engine, Linker, Module, Store

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, types
from wasmllm.sandbox.binary import Census
from wasmllm.sandbox.compiler import Compiled
from wasmllm.sandbox.core import builtins, calls, native
from wasmllm.sandbox.core.machine import Machine
from wasmllm.sandbox.core.memory import Memory
from wasmllm.sandbox.core.plan import Builtin, CoreType, Export, Import, Lowered, Options, Plan
from wasmllm.sandbox.interface import describe, not_served
from wasmllm.sandbox.program import Enter, Instance, Linkage, Program
from wasmllm.sandbox.types import Signature

_REALLOC = CoreType("iiii", "i")


class CoreProgram(Program):
    def __init__(
        self, engine: Engine, linkage: Linkage, modules: Sequence[Compiled[Module]], plan: Plan
    ) -> None:
        memories, tables, heaps = (sum(x.census[field] for x in modules) for field in range(3))
        super().__init__(engine, linkage, Census(memories, tables, bool(heaps)))
        self._modules, self._plan = modules, plan
        self._linker = Linker(engine)
        self._linker.allow_shadowing = True  # A module may import one function twice.
        self._wiring = native.Wiring(self._linker, [x.code for x in modules], plan.linked)
        self._entries: dict[tuple[str, str], calls.Entry] = {}
        self._builtins: dict[int, tuple[CoreType, native.Body]] = {}
        """By identity: many imports may name one, and even to hash its type can take long."""
        if linkage.system_wasi:
            self._linker.define_wasi()
        self._functions = [self._define(wanted) for wanted in plan.imports]
        self.exports = list(plan.exports)
        lifted = (each for functions in plan.exports.values() for each in functions.values())
        used = [x.target.options for x in plan.imports] + [each.options for each in lifted]
        self._memories = {x for x in (plan.memory, *(each.memory for each in used)) if x}
        names = (x.target.interface for x in plan.imports if isinstance(x.target, Lowered))
        self.unserved = [name for name in dict.fromkeys(names) if not linkage.offer.serves(name)]

    def on(self, engine: Engine) -> Program | None:
        modules = [moved for module in self._modules if (moved := module.on(engine))]
        if len(modules) < len(self._modules):
            return None
        return CoreProgram(engine, self._linkage, modules, self._plan)

    def close(self) -> None:
        self._wiring.close()

    def entry(self, interface: str, function: str) -> calls.Entry:
        if (interface, function) not in self._entries:
            self.require(interface, function)
        return self._entries[interface, function]

    def _define(self, wanted: Import) -> native.HostFunction:
        target = wanted.target
        if isinstance(target, Builtin):
            if id(target) not in self._builtins:
                self._builtins[id(target)] = builtins.define(target)
            what, (kind, body) = f"`{target.name}`", self._builtins[id(target)]
        else:
            what = describe(target.interface, target.function)
            kind, body = self._lower(target, what, wanted.type)
        types.compare(f"imports {what}", wanted.type, kind)
        self._check(target.options.realloc, _REALLOC)
        function = native.HostFunction(kind, body)
        function.define(self._linker, wanted.module, wanted.name)
        return function

    def _lower(self, target: Lowered, what: str, kind: CoreType) -> tuple[CoreType, native.Body]:
        name = target.function
        if interface := self._linkage.offer.find(target.interface, name):
            return calls.lower(interface.signature(name), interface.answer(name), target)
        if "?" in kind.parameters + kind.results:
            raise ComponentError(f"it imports {what}, which this host does not serve")

        def refuse(*_: object) -> None:
            raise not_served(what)

        return kind, refuse

    def _bind(self, name: str, export: tuple[str, str], signature: Signature) -> None:
        if (lifted := self._plan.exports[name].get(export[1])) is None:
            raise ComponentError(f"its export {name} lacks the function `{export[1]}`")
        if lifted.signature:
            types.compare(f"exports {describe(name, export[1])}", lifted.signature, signature)
        entry = calls.Entry(lifted, Signature((), None) if lifted.is_main else signature)
        self._check(lifted.function, entry.type)
        self._check(lifted.options.realloc, _REALLOC)
        self._check(lifted.options.post_return, CoreType(entry.type.results))
        self._entries[export] = entry

    def _check(self, function: Export | None, expected: CoreType) -> None:
        if function:
            types.compare(f"exports `{function.name}`", self._plan.types[function], expected)

    def _instantiate(self, store: Store, context: abi.Context) -> Enter:
        plan, machine = self._plan, Machine(context.address, self._plan)
        enter = functools.partial(self._enter, machine)
        enter(context)
        self._wiring.instantiate(context.address, machine.instances)
        if plan.initializer:
            machine.call(plan.initializer)
        return enter

    def _memory_sizes(self, context: abi.Context) -> Collection[int]:
        machine: Machine | None = context.machine
        return machine.memory_sizes(self._memories) if machine else ()

    def _enter(self, machine: Machine, context: abi.Context) -> Instance:
        if context.machine is None:
            context.machine = machine
            machine.serve(guest := context.guest)
            if self._plan.memory:
                guest.hosts[Memory] = machine.boundary(Options(self._plan.memory))
        return _Instance(self, machine)


@dataclass(frozen=True)
class _Instance(Instance):
    _program: CoreProgram
    _machine: Machine

    def offers(self, interface: str) -> bool:
        return self._program.exported(interface) is not None

    def call(
        self,
        interface: str,
        function: str,
        *arguments: object,
        on_return: Callable[[Any], object] = lambda _: None,
    ) -> Any:
        return self._program.entry(interface, function).call(self._machine, arguments, on_return)
