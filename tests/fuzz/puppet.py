"""A core module that imports all that the host serves, and calls whatever a script says."""

import gc
import random
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from wasmtime import Module, wat2wasm

from wasmllm.apps.host import _CAPABILITIES, _INTERFACES
from wasmllm.backends import open_backend
from wasmllm.capabilities import AppContext, Grants
from wasmllm.config.limits import Limits
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ComponentError
from wasmllm.sandbox import Exit, Guest, types, wit
from wasmllm.sandbox.binary import Census
from wasmllm.sandbox.compiler import Compiled
from wasmllm.sandbox.core import CoreProgram, builtins, calls
from wasmllm.sandbox.core.codecs import codec
from wasmllm.sandbox.core.ends import WAITABLE, ReadableEnd, Subtask, WritableEnd
from wasmllm.sandbox.core.plan import (
    NUMBERS,
    Builtin,
    CoreType,
    Export,
    Import,
    Lowered,
    Options,
    Plan,
)
from wasmllm.sandbox.core.tasks import Task
from wasmllm.sandbox.interface import Offer
from wasmllm.sandbox.program import Linkage
from wasmllm.wasi import filesystem
from wasmllm.wasi.http import messages, pipe, streaming

LIMITS = Limits(host_memory_mib=1, max_handles=32, log_kib=1)
OPTIONS = Options(Export(0, "memory"), Export(0, "realloc"))
ASYNC = OPTIONS._replace(is_async=True)
HEAD = messages.RequestHead("POST", "http", "localhost", "/", [("content-length", b"4")])
TEXTS = [b"a", b"folder", b"folder/file", b"..", b"/", b"content-length", b"4", b"\xff", b"http"]
"""Each lies at 32 times its index. The script's own bytes follow them."""
EDGES = [0xFFFF, 0x1_0000, 0xFFF8, (1 << 28) - 1, 1 << 31, (1 << 32) - 1, (1 << 64) - 1, 0xD800]
SCRIPT, RESULTS = 512, 8192
_WILD = 0xF8
"""From this choice on, an argument is any number."""
_HTTP = "wasi:http/types@0.3.0"


class _NoHandle(Exception):
    """The guest holds none that fits, so the call is left out."""


@dataclass(frozen=True)
class _Held:
    name: str
    fits: Callable[[object], bool] = lambda _: True


def _end(kind, side):
    return _Held(WAITABLE, lambda end: isinstance(end, side) and end.kind == kind)


_SET, _SUBTASK = _Held(calls.WAITABLE_SET), _Held(WAITABLE, lambda x: isinstance(x, Subtask))
_HANDLES = {
    "waitable.join": [_Held(WAITABLE), _SET],
    **{f"waitable-set.{name}": [_SET] for name in ("wait", "poll", "drop")},
    **{f"subtask.{name}": [_SUBTASK] for name in ("cancel", "drop")},
}


def _targets():
    """Each import, with its core type and the types of its parameters."""
    resources = set()
    for interface in _INTERFACES:
        for name in interface.declared.functions:
            signature = interface.signature(name)
            for options in [OPTIONS, ASYNC][: 1 + name.startswith(("wait-", "send"))]:
                target = Lowered(interface.name, name, options)
                yield target, calls.lower(signature, None, target)[0], signature.parameters
            resources |= {x for x in signature.parameters if isinstance(x, types.HandleType)}
    defined = [(Builtin("resource.drop", kind), [kind]) for kind in sorted(resources, key=str)]
    functions = wit.declarations()[_HTTP].functions
    streams = [types.StreamType(element) for element in ("u8", "string", None)]
    streams += [
        functions[x]().parameters[-1]
        for x in ("[static]response.new", "[static]request.consume-body")
    ]
    for name in builtins._TYPES:
        if name.startswith("stream."):
            side = WritableEnd if "writ" in name else ReadableEnd
            for kind in streams:
                parameters = [_end(kind, side), "string"] * (name != "stream.new")
                defined.append((Builtin(name, kind, ASYNC), parameters))
        elif not name.startswith("resource."):
            defined.append((Builtin(name, options=OPTIONS), _HANDLES.get(name, [])))
    for builtin, kinds in defined:
        yield builtin, builtins.define(builtin)[0], kinds


def _module(targets):
    imports, functions = [], []
    for index, (_, kind, _) in enumerate(targets):
        parameters, results = (" ".join(NUMBERS[x] for x in side) for side in kind)
        arguments = " ".join(f"(local.get {x})" for x in range(len(kind.parameters)))
        signature = f"(param {parameters}) (result {results})"
        imports.append(f'(import "host" "{index}" (func {signature}))')
        functions.append(f'(func (export "{index}") {signature} (call {index} {arguments}))')
    return wat2wasm(f"""(module {" ".join(imports + functions)} (memory (export "memory") 1)
      (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 16384)))""")


class Puppet:
    """It has files, and no grant that reaches a model, a database or the network."""

    def __init__(self, sandbox, folder: Path, stack: ExitStack):
        self._targets = targets = list(_targets())
        imports = [Import("host", str(i), kind, x) for i, (x, kind, _) in enumerate(targets)]
        exported = {Export(0, each.name): each.type for each in imports}
        exported[OPTIONS.realloc] = CoreType("iiii", "i")
        plan = Plan(imports, {}, exported, memory=OPTIONS.memory)
        compiled = Compiled(Module(sandbox.engine, _module(targets)), Census(1), None)
        linkage = Linkage("puppet", Offer(_INTERFACES), False)
        self._program = CoreProgram(sandbox.engine, linkage, [compiled], plan)
        backend = stack.enter_context(closing(open_backend(load_runtime_config(None))))
        context = AppContext(LIMITS, backend, stack)
        configured = [(each.interfaces, each.configure(context)) for each in _CAPABILITIES]
        self._prepare = {x.host: prepare for interfaces, prepare in configured for x in interfaces}
        (file := folder / "file").write_text("content")
        self._grants = Grants(files=filesystem.mount({"/folder/file": file}), variables={"a": "b"})

    def seeds(self):
        """A call of each import, and then a few dozen others."""
        indices = [index.to_bytes(2, "little") for index in range(len(self._targets))]
        source = random.Random(0)
        return [index + bytes(8) + source.randbytes(200) for index in indices]

    def run(self, script):
        guest = Guest("puppet", LIMITS, timeout=0.05)
        guest.prepare = lambda kind: self._prepare[kind](guest, self._grants)
        with suppress(ComponentError, Exit), self._program.instantiate(guest) as instance:
            self._play(instance._machine, script)
        instance = None
        assert not guest.handles
        if guest.ledger.memory.held:
            gc.collect()
            assert not guest.ledger.memory.held

    def _play(self, machine, script):
        memory, source = machine.boundary(OPTIONS), iter(script)
        memory.write(0, b"".join(text.ljust(32, b"\0") for text in TEXTS))
        memory.write(SCRIPT, script[: RESULTS - SCRIPT])
        machine.task = Task(None, lambda _: None)
        _give_requests(machine)
        for low, high in zip(source, source, strict=False):
            index = (low | high << 8) % len(self._targets)
            _, kind, parameters = self._targets[index]
            with suppress(_NoHandle):
                flat = [x for each in parameters for x in _arguments(machine, each, source)]
                flat += [RESULTS] * len(kind.parameters)
                machine.call(Export(0, str(index)), *flat[: len(kind.parameters)])
        machine.scheduler.finish()


def _give_requests(machine):
    guest, old, new = machine.guest, pipe.Pipe(machine.guest), pipe.Pipe(machine.guest)
    for body in (old, new):
        body.put(b"body")
        body.end()
    machine.add("wasi:http/types@0.2.incoming-request", messages.IncomingRequest(guest, HEAD, old))
    machine.add("wasi:http/types@0.2.response-outparam", messages.ResponseOutparam())
    machine.add("wasi:http/types@0.3.request", streaming.Request.arriving(guest, HEAD, new))


def _arguments(machine, kind, source):
    """Mostly such as fit `kind`, or few calls would get past the first check."""
    choice = next(source, 0)
    if isinstance(kind, _Held):
        held = (x for x, name in machine._kinds.items() if name == kind.name)
        handles = [x for x in held if kind.fits(machine.guest.handles[x])]
        if choice < _WILD and not handles:
            raise _NoHandle
        return [handles[choice % len(handles)] if choice < _WILD else _number(source)]
    width = len(codec(kind).flat)
    if choice >= _WILD:
        return [_number(source) for _ in range(width)]
    match kind:
        case types.HandleType():
            return _arguments(machine, _Held(kind.resource), source)
        case types.StreamType():
            return _arguments(machine, _end(kind, ReadableEnd), source)
        case "string" | types.ListType("u8"):
            return [32 * (index := choice % len(TEXTS)), len(TEXTS[index])]
        case types.ListType():
            return [RESULTS, choice % 3]
        case types.RecordType():
            return [x for _, field in kind.fields for x in _arguments(machine, field, source)]
        case types.OptionType():
            payloads = [None, kind.payload]
        case types.ResultType():
            payloads = [kind.ok, kind.err]
        case types.VariantType():
            payloads = [payload for _, payload in kind.cases]
        case _:
            return [choice, *[0] * width][:width]
    index = choice % len(payloads)
    return [index, *_arguments(machine, payloads[index], source), *[0] * width][:width]


def _number(source):
    if (choice := next(source, 0)) < 0x80:
        return choice
    return EDGES[choice % len(EDGES)] if choice >= 0xE0 else SCRIPT + 4 * (choice - 0x80)
