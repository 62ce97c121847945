"""Wasmtime's private C bindings for components; core/native.py has those for modules.

The stock component API cannot return the error of a `result<option<T>, E>`, wraps integers
silently, keeps one last exception for all threads and copies lists element by element. So values
are read and written in place (see layout.py), and calls cross here.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_size_t, c_uint32, c_void_p, py_object
from typing import Any

from wasmtime import Config, Store, WasmtimeError, _ffi
from wasmtime.component import Func, FuncType, LinkerInstance, ResourceType

from wasmllm.errors import ComponentError
from wasmllm.sandbox.guest import Guest

ffi: Any = _ffi

VALUE_SIZE = 32
PAYLOAD = 8
"""A value is its kind in one byte, then at this offset a scalar, a pointer or a (size, data)."""
NAME_SIZE = 16
"""A record's entry is a name and a value; a variant's payload is a name and a pointer."""

UNKNOWN_LAYOUT = (
    "the installed wasmtime lays out its values in a way that wasmllm does not know; "
    "reinstall wasmllm, which brings the wasmtime that it needs"
)

MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
"""The address space. `struct` reads it several times faster than ctypes follows a pointer."""

_KIND_NAMES = (
    "BOOL S8 U8 S16 U16 S32 U32 S64 U64 F32 F64 CHAR STRING LIST RECORD TUPLE VARIANT ENUM OPTION "
    "RESULT FLAGS RESOURCE"
)
KINDS = {
    name.lower(): int(getattr(ffi, f"WASMTIME_COMPONENT_{name}").value)
    for name in _KIND_NAMES.split()
}

# These calls are too short to be worth giving up the GIL for.
quick = ctypes.PyDLL(str(ffi.filename))
blocking = ctypes.CDLL(str(ffi.filename))


def declare(library: ctypes.CDLL, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    function = library[name]
    function.restype, function.argtypes = result, parameters
    return function


def _component(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return declare(quick, f"wasmtime_component_{name}", result, *parameters)


# Wasmtime frees what we write, so it must also allocate it. New vectors hold valid empty values.
new_bytes = declare(quick, "wasm_byte_vec_new", None, c_void_p, c_size_t, c_char_p)
new_list = _component("vallist_new_uninit", None, c_void_p, c_size_t)
new_record = _component("valrecord_new_uninit", None, c_void_p, c_size_t)
new_tuple = _component("valtuple_new_uninit", None, c_void_p, c_size_t)
new_flags = _component("valflags_new_uninit", None, c_void_p, c_size_t)
new_value = functools.partial(
    _component("val_new", c_void_p, c_void_p), ctypes.create_string_buffer(VALUE_SIZE)
)
_delete_value = _component("val_delete", None, c_void_p)
_new_host = _component("resource_host_new", c_void_p, c_bool, c_uint32, c_uint32)
_host_to_any = _component("resource_host_to_any", c_void_p, c_void_p, c_void_p, c_void_p)
_any_to_host = _component("resource_any_to_host", c_void_p, c_void_p, c_void_p, c_void_p)
_host_handle = _component("resource_host_rep", c_uint32, c_void_p)
_delete_host = _component("resource_host_delete", None, c_void_p)
_new_error = declare(quick, "wasmtime_error_new", c_void_p, c_char_p)
_DEFINITION = (c_void_p, c_char_p, c_size_t)
_add_function = _component(
    "linker_instance_add_func", c_void_p, *_DEFINITION, c_void_p, py_object, c_void_p
)
_add_resource = _component("linker_instance_add_resource", c_void_p, *_DEFINITION, *[c_void_p] * 4)
_watch_epoch = declare(quick, "wasmtime_store_epoch_deadline_callback", None, *[c_void_p] * 4)
_call = declare(
    blocking,
    "wasmtime_component_func_call",
    c_void_p,
    c_void_p,
    c_void_p,
    *[c_void_p, c_size_t] * 2,
)


class Context:
    """A store and the guest that runs in it."""

    __slots__ = ("_found", "_found_address", "address", "guest", "machine")

    def __init__(self, address: int, guest: Guest) -> None:
        self.guest = guest
        self.machine: Any = None
        """The state of a guest that core/ runs."""
        self.address = address
        self._found = c_void_p()
        self._found_address = ctypes.addressof(self._found)

    def read_handle(self, resource: int) -> int:
        if error := _any_to_host(self.address, resource, self._found_address):
            raise error_at(error)
        host = self._found.value
        handle: int = _host_handle(host)
        _delete_host(host)
        return handle

    def write_handle(self, handle: int, type_number: int, address: int) -> None:
        host = _new_host(True, handle, type_number)
        error = _host_to_any(self.address, host, address)
        _delete_host(host)
        if error:
            raise error_at(error)

    def call(self, function: Func, arguments: int, count: int, results: int, wanted: int) -> None:
        raw = ctypes.byref(function._func)
        if error := _call(raw, self.address, arguments, count, results, wanted):
            raise error_at(error)

    def trap(self, failure: BaseException) -> int:
        self.guest.failure = failure
        return _trap(str(failure) or type(failure).__name__)


Handler = Callable[[Context, int, int, int, int], None]
"""Answers a call, given the address and number of its arguments, and the same of its results."""

# A C callback is told only the address of its store, so this cannot belong to any one object.
contexts: dict[int, Context] = {}
_DETACHED = "the store has no guest attached; call the guest inside the `attach` block"


@contextmanager
def bind(store: Store, guest: Guest) -> Iterator[Context]:
    address = ctypes.addressof(store._context().contents)
    context = Context(address, guest)
    if contexts.setdefault(address, context) is not context:
        raise ComponentError("the store is already attached; leave that `attach` block first")
    try:
        yield context
    finally:
        del contexts[address]


def callback(result: Any, *parameters: Any) -> Callable[[Callable[..., int | None]], object]:
    return CFUNCTYPE(result, *parameters)


# No exception may leave a callback, not even KeyboardInterrupt: ctypes would return garbage.
@callback(c_void_p, py_object, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)
def _on_call(
    handler: Handler, store: int, _: int, arguments: int, count: int, results: int, wanted: int
) -> int | None:
    try:
        handler(contexts[store], arguments, count, results, wanted)
    except BaseException as failure:
        return _fail(store, failure)
    return None


@callback(c_void_p, c_void_p, c_void_p, c_uint32)
def _on_drop(_: int, store: int, handle: int) -> int | None:
    try:
        contexts[store].guest.drop(handle)
    except BaseException as failure:
        return _fail(store, failure)
    return None


@callback(c_void_p, c_void_p, c_void_p, ctypes.POINTER(ctypes.c_uint64), c_void_p)
def _on_epoch(store: int, _: int, ticks: Any, __: int) -> int | None:
    try:
        ticks[0] = 1
        contexts[store].guest.pace()
    except BaseException as failure:
        return _fail(store, failure)
    return None


def _fail(store: int, failure: BaseException) -> int:
    context = contexts.get(store)
    return context.trap(failure) if context else _trap(_DETACHED)


def define_function(instance: LinkerInstance, name: str, handler: Handler) -> None:
    """The linker does not own `handler`: the caller keeps it alive for good."""
    encoded = name.encode()
    if error := _add_function(instance.ptr(), encoded, len(encoded), _on_call, handler, None):
        raise error_at(error)


def define_resource(instance: LinkerInstance, name: str, type_number: int) -> None:
    encoded = name.encode()
    with ResourceType.host(type_number) as kind:
        error = _add_resource(
            instance.ptr(), encoded, len(encoded), kind.ptr(), _on_drop, None, None
        )
    if error:
        raise error_at(error)


def check_guest_each_epoch(store: Store) -> None:
    _watch_epoch(store.ptr(), _on_epoch, None, None)
    store.set_epoch_deadline(1)


@contextmanager
def values(count: int) -> Iterator[int]:
    """The address of `count` empty values, whose contents are freed afterwards."""
    buffer = ctypes.create_string_buffer(VALUE_SIZE * (count + 1))
    start = ctypes.addressof(buffer)
    try:
        yield start
    finally:
        for index in range(count):
            _delete_value(start + index * VALUE_SIZE)


def is_async(function: FuncType) -> bool:
    return bool(ffi.wasmtime_component_func_type_async(function.ptr()))


def allow_async(config: Config, allowed: bool) -> None:
    for feature in ("async", "more_async_builtins", "async_stackful"):
        getattr(ffi, f"wasmtime_config_wasm_component_model_{feature}_set")(config.ptr(), allowed)


def use_pool(config: Config, **settings: int) -> None:
    """Turn on the pooling allocator; `settings` are named as in its C API."""
    pool = ffi.wasmtime_pooling_allocation_config_new()
    for name, value in settings.items():
        getattr(ffi, f"wasmtime_pooling_allocation_config_{name}_set")(pool, value)
    ffi.wasmtime_pooling_allocation_strategy_set(config.ptr(), pool)
    ffi.wasmtime_pooling_allocation_config_delete(pool)


def _trap(message: str) -> int:
    error: int = _new_error(message.encode(errors="replace").replace(b"\0", b" "))
    return error


def cause_of(error: WasmtimeError) -> str:
    """In one line, without the contexts around it or a backtrace."""
    causes = str(error).partition("Stack backtrace:")[0].rpartition("Caused by:")[2]
    return ": ".join(re.sub(r"^\d+: ", "", line.strip()) for line in causes.strip().splitlines())


def error_at(address: int) -> WasmtimeError:
    return WasmtimeError._from_ptr(ctypes.cast(address, ctypes.POINTER(ffi.wasmtime_error_t)))


def check_layout() -> None:
    """Refuse a wasmtime whose values are not laid out as this package reads and writes them."""
    value = ffi.wasmtime_component_val_t
    found_and_expected = [
        (ctypes.sizeof(value), VALUE_SIZE),
        (value.kind.size, 1),
        (value.of.offset, PAYLOAD),
        (ctypes.sizeof(ffi.wasm_name_t), NAME_SIZE),
        (ffi.wasm_name_t.data.offset, 8),
        (ffi.wasmtime_component_vallist_t.data.offset, 8),
        (ffi.wasmtime_component_valrecord_entry_t.val.offset, NAME_SIZE),
        (ffi.wasmtime_component_valvariant_t.val.offset, NAME_SIZE),
        (ffi.wasmtime_component_valresult_t.val.offset, 8),
        (len(ffi.wasmtime_component_func_callback_t._argtypes_), 7),
    ]
    if any(found != expected for found, expected in found_and_expected):
        raise ComponentError(UNKNOWN_LAYOUT)


check_layout()
