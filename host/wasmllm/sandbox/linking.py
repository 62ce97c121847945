"""Defines a component's imports in a linker, each under the exact name and version it asks for."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import WeakKeyDictionary

from wasmtime import Store, WasmtimeError
from wasmtime.component import Component, Linker, LinkerInstance

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, writing
from wasmllm.sandbox.guest import Guest
from wasmllm.sandbox.interface import Interface
from wasmllm.sandbox.reflection import Reflection, family

_defined: WeakKeyDictionary[Linker, dict[str, set[str]]] = WeakKeyDictionary()
"""One linker may serve many components, but refuses a second definition and cannot be asked."""


def link(linker: Linker, component: Component, interfaces: Iterable[Interface]) -> None:
    """Define those of the component's imports that are among `interfaces`, and no others."""
    try:
        define_imports(linker, component, interfaces, provided=lambda _: True)
    except ComponentError as error:
        raise ComponentError(f"cannot link the component: {error}") from None


@contextmanager
def attach(store: Store, guest: Guest) -> Iterator[abi.Context]:
    """Route the store's host calls to `guest`, and free all that it holds afterwards."""
    with abi.bind(store, guest) as context:
        try:
            yield context
        finally:
            guest.close()


def define_imports(
    linker: Linker,
    component: Component,
    interfaces: Iterable[Interface],
    provided: Callable[[str], bool],
) -> Reflection:
    """An import that is neither among `interfaces` nor `provided` already traps when called."""
    served = {family(interface.name): interface for interface in interfaces}
    known = {name: interface.declared for name, interface in served.items()}
    reflection = Reflection(linker.engine, component, known)
    defined = _defined.setdefault(linker, {})
    for name in reflection.functions:
        interface = served.get(family(name))
        if interface is None and provided(name):
            continue
        try:
            with (
                linker.root() as root,
                root.add_instance(name) if name else nullcontext(root) as to,
            ):
                _define(to, name, interface, reflection, defined.setdefault(name, set()))
        except WasmtimeError as error:
            raise ComponentError(f"{name} cannot be defined in this linker: {error}") from None
    return reflection


def _define(
    instance: LinkerInstance,
    name: str,
    interface: Interface | None,
    reflection: Reflection,
    defined: set[str],
) -> None:
    for resource, handle in reflection.resources[name].items():
        if resource not in defined:
            abi.define_resource(instance, resource, writing.type_number(handle))
            defined.add(resource)
    for function, found in reflection.functions[name].items():
        what = f"`{function}` of {name}" if name else f"`{function}`"
        declared = interface.declared.functions.get(function) if interface else None
        reflection.check(f"imports {what}", found, declared() if declared else None)
        if function not in defined:
            handler = _handler(interface, function) if declared else _refusal(what)
            abi.define_function(instance, function, handler)
            defined.add(function)


# These caches keep the handlers alive for as long as any linker or instance may call them.
@functools.cache
def _handler(interface: Interface, function: str) -> abi.Handler:
    return interface.handler(function)


@functools.cache
def _refusal(what: str) -> abi.Handler:
    def refuse(*_: object) -> None:
        raise ComponentError(f"it called {what}, which this host does not serve")

    return refuse
