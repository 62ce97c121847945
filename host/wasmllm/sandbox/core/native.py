"""Wasmtime's private C bindings for modules. Its Python wrappers cost far more than the calls.

Here a core value is its bits, as an unsigned number. Wasmtime checks the type of every import and
of every call into a guest, so a mistake in a plan gives an error.
"""

import ctypes
import functools
import struct
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_void_p, py_object
from typing import Any

from wasmtime import FuncType, Linker, Module, ValType, WasmtimeError
from wasmtime import Trap as StockTrap

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi
from wasmllm.sandbox.abi import MEMORY, blocking, declare, ffi, quick
from wasmllm.sandbox.core import plan
from wasmllm.sandbox.core.plan import NUMBERS, CoreType

_VALUE_SIZE = ctypes.sizeof(ffi.wasmtime_val_t)
_KINDS = {
    letter: getattr(ffi, f"WASMTIME_{name.upper()}").value for letter, name in NUMBERS.items()
}
_SORTS = {
    plan.FUNCTION: ffi.WASMTIME_EXTERN_FUNC.value,
    plan.MEMORY: ffi.WASMTIME_EXTERN_MEMORY.value,
}
_RAW_BITS = {"i": "I12x", "f": "I12x", "I": "Q8x", "F": "Q8x"}
_WORD = struct.Struct("=Q")
_P = c_void_p

_caller_context = declare(quick, "wasmtime_caller_context", _P, _P)
_new_trap = declare(quick, "wasmtime_trap_new", _P, c_char_p, c_size_t)
_NAME = (c_char_p, c_size_t)
_define_function = declare(
    quick, "wasmtime_linker_define_func_unchecked", _P, _P, *_NAME, *_NAME, _P, _P, py_object, _P
)
_clone_linker = declare(quick, "wasmtime_linker_clone", _P, _P)
_export = declare(quick, "wasmtime_instance_export_get", c_bool, _P, _P, *_NAME, _P)
_memory_data = declare(quick, "wasmtime_memory_data", _P, _P, _P)
_memory_size = declare(quick, "wasmtime_memory_data_size", c_size_t, _P, _P)
# This takes a millisecond for a large library.
_define_instance = declare(blocking, "wasmtime_linker_define_instance", _P, _P, _P, *_NAME, _P)
# These two run the guest's code, which only another thread can interrupt.
_instantiate = declare(blocking, "wasmtime_linker_instantiate", _P, *[_P] * 5)
_call = declare(blocking, "wasmtime_func_call", _P, _P, _P, c_char_p, c_size_t, _P, c_size_t, _P)

Body = Callable[..., int | None]
"""A host function. It takes the machine and its arguments, and gives its result if it has one."""


class HostFunction:
    """The linker does not own it: whoever defines it keeps it alive."""

    __slots__ = ("body", "kind", "unpack")

    def __init__(self, kind: CoreType, body: Body) -> None:
        self.kind = kind
        self.body = body
        self.unpack = struct.Struct("=" + "".join(map(_RAW_BITS.__getitem__, kind[0]))).unpack_from

    def define(self, linker: Linker, module: str, name: str) -> None:
        names = module.encode(), len(module.encode()), name.encode(), len(name.encode())
        # A type belongs to the first engine that sees it, and a second would abort: none is kept.
        kind = FuncType(*([getattr(ValType, NUMBERS[x])() for x in side] for side in self.kind))
        if error := _define_function(linker.ptr(), *names, kind.ptr(), _on_call, self, None):
            raise abi.error_at(error)


# No exception may leave a callback, not even KeyboardInterrupt: ctypes would return garbage.
@abi.callback(_P, py_object, _P, _P, c_size_t)
def _on_call(function: HostFunction, caller: int, values: int, _: int) -> int | None:
    context = None
    try:
        context = abi.contexts[_caller_context(caller)]
        context.guest.give_way()
        arguments = function.unpack(MEMORY, values) if function.kind.parameters else ()
        result = function.body(context.machine, *arguments)
        if function.kind.results:
            _WORD.pack_into(MEMORY, values, result)
    except BaseException as failure:
        if context:
            context.guest.failure = failure
        trap: int = _new_trap(b"a call to the host failed", 25)
        return trap
    return None


class _Copy(Linker):
    def __init__(self, linker: Linker) -> None:
        pointer = ctypes.cast(_clone_linker(linker.ptr()), ctypes.POINTER(ffi.wasmtime_linker_t))
        self._set_ptr(pointer)


class Wiring:
    """Modules, of which the later ones can import from those that are `linked`.

    An instance's exports are defined in a copy of the linker, which must allow shadowing. The copy
    is used again, as it knows their thousands of names by then. What it holds of an earlier store
    is shadowed before any module asks for it.
    """

    def __init__(self, linker: Linker, modules: Sequence[Module], linked: frozenset[int]) -> None:
        self._linker, self._modules, self._linked = linker, modules, linked
        self._idle: deque[Linker] = deque(maxlen=1)

    def instantiate(self, store: int, made: list[Any]) -> None:
        """Add an instance of each module to `made`."""
        try:
            linker = self._idle.pop()
        except IndexError:
            linker = _Copy(self._linker) if self._linked else self._linker
        own, trap = linker.ptr(), c_void_p()
        try:
            for number, module in enumerate(self._modules):
                instance = ctypes.byref(ffi.wasmtime_instance_t())
                _check(_instantiate(own, store, module.ptr(), instance, ctypes.byref(trap)), trap)
                made.append(instance)
                if number in self._linked:
                    name = plan.label(number).encode()
                    _check(_define_instance(own, store, name, len(name), instance), trap)
        finally:
            self._idle.append(linker)

    def close(self) -> None:
        for linker in (*self._idle, self._linker):
            linker.close()
        for module in self._modules:
            module.close()


class Extern:
    """A function or a memory. It must not be used once its store has closed."""

    def __init__(self, store: int, instance: Any, name: str, sort: int) -> None:
        self._store = store
        self._extern = extern = ffi.wasmtime_extern_t()
        self._address = ctypes.addressof(extern) + ffi.wasmtime_extern_t.of.offset
        encoded = name.encode()
        found = _export(store, instance, encoded, len(encoded), ctypes.addressof(extern))
        if not found or extern.kind != _SORTS[sort]:
            raise ComponentError(f"its export `{name}` is not of the kind that it is used as")


class LinearMemory(Extern):
    def extent(self) -> tuple[int, int]:
        """Its address and its size."""
        store, address = self._store, self._address
        return _memory_data(store, address) or 0, _memory_size(store, address)

    def view(self) -> memoryview:
        start, size = self.extent()
        return MEMORY[start : start + size]


class Function(Extern):
    def __init__(self, store: int, instance: Any, name: str, kind: CoreType) -> None:
        super().__init__(store, instance, name, plan.FUNCTION)
        self._pack, self._template = _argument_layout(kind.parameters)
        self._counts = len(kind.parameters), len(kind.results)
        self._mask = (1 << (64 if kind.results.isupper() else 32)) - 1
        self._result, self._trap = ffi.wasmtime_val_t(), c_void_p()
        self._outputs = ctypes.addressof(self._result), ctypes.addressof(self._trap)

    def __call__(self, *arguments: int) -> int:
        """Raises `WasmtimeError`. A function without a result gives 0."""
        values = self._template.copy()
        values[1::2] = arguments
        (count, wanted), (result, trap) = self._counts, self._outputs
        error = _call(self._store, self._address, self._pack(*values), count, result, wanted, trap)
        if error or self._trap:
            _check(error, self._trap)
        bits: int = _WORD.unpack_from(MEMORY, result + abi.PAYLOAD)[0]
        return bits & self._mask


@functools.lru_cache(1024)
def _argument_layout(letters: str) -> tuple[Callable[..., bytes], list[int]]:
    padding = _VALUE_SIZE - abi.PAYLOAD - 8
    layout = struct.Struct("=" + f"B7xQ{padding}x" * len(letters))
    return layout.pack, [part for letter in letters for part in (_KINDS[letter], 0)]


def _check(error: int | None, trap: c_void_p) -> None:
    if error:
        raise abi.error_at(error)
    if address := trap.value:
        trap.value = None
        with StockTrap._from_ptr(ctypes.cast(address, ctypes.POINTER(ffi.wasm_trap_t))) as stock:
            raise WasmtimeError(stock.message)


if (ffi.wasmtime_val_t.of.offset, ctypes.sizeof(ffi.wasmtime_val_raw_t)) != (abi.PAYLOAD, 16):
    raise ComponentError(abi.UNKNOWN_LAYOUT)
