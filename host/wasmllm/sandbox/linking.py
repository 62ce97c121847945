"""Defines a component's imports in a linker, each under the exact name and version it asks for."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import WeakKeyDictionary

from wasmtime import Store, WasmtimeError
from wasmtime.component import Component, Linker, LinkerInstance

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, reading, writing
from wasmllm.sandbox.guest import Guest
from wasmllm.sandbox.interface import Interface, Offer, describe, not_served
from wasmllm.sandbox.reflection import Reflection

_defined: WeakKeyDictionary[Linker, dict[str, set[str]]] = WeakKeyDictionary()
"""One linker may serve many components, but refuses a second definition and cannot be asked."""


def link(linker: Linker, component: Component, interfaces: Iterable[Interface]) -> None:
    """Define those of the component's imports that are among `interfaces`, and no others."""
    try:
        define_imports(linker, component, Offer(interfaces), provided=lambda _: True)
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
    linker: Linker, component: Component, offer: Offer, provided: Callable[[str], bool]
) -> Reflection:
    """An import that is neither in the `offer` nor `provided` already traps when called."""
    reflection = Reflection(linker.engine, component, offer)
    defined = _defined.setdefault(linker, {})
    for name in reflection.functions:
        if not offer.serves(name) and provided(name):
            continue
        try:
            with (
                linker.root() as root,
                root.add_instance(name) if name else nullcontext(root) as to,
            ):
                _define(to, name, offer, reflection, defined.setdefault(name, set()))
        except WasmtimeError as error:
            raise ComponentError(f"{name} cannot be defined in this linker: {error}") from None
    return reflection


def _define(
    instance: LinkerInstance,
    name: str,
    offer: Offer,
    reflection: Reflection,
    defined: set[str],
) -> None:
    for resource, handle in reflection.resources[name].items():
        if resource not in defined:
            abi.define_resource(instance, resource, writing.type_number(handle))
            defined.add(resource)
    for function, found in reflection.functions[name].items():
        what, interface = describe(name, function), offer.find(name, function)
        expected = interface.signature(function) if interface else None
        reflection.check(f"imports {what}", found, expected)
        if function not in defined:
            handler = _handler(interface, function) if interface else _refusal(what)
            abi.define_function(instance, function, handler)
            defined.add(function)


# These caches keep the handlers alive for as long as any linker or instance may call them.
@functools.cache
def _handler(interface: Interface, function: str) -> abi.Handler:
    signature, answer = interface.signature(function), interface.answer(function)
    read = reading.sequence_reader(signature.parameters)
    write = writing.writer(signature.result) if signature.result else None
    arity = len(signature.parameters), int(write is not None)

    def handle(context: abi.Context, arguments: int, count: int, result: int, wanted: int) -> None:
        if (count, wanted) != arity:
            raise reading.WrongType
        guest = context.guest
        guest.give_way()
        guest.transit.settle()  # Wasmtime frees a result only after its call has returned.
        value = answer(guest, read(context, arguments))
        if write:
            write(context, value, result)

    return handle


@functools.cache
def _refusal(what: str) -> abi.Handler:
    def refuse(*_: object) -> None:
        raise not_served(what)

    return refuse
