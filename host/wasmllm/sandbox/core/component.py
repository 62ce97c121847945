"""Takes a component apart, by following its definitions as far as they go without running any.

Every import of a core module is traced to where it comes from, and renamed to say so. Wasmtime's
linker can then wire an instance by itself, and checks the type of each wire.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from wasmllm.sandbox import binary, types
from wasmllm.sandbox.binary import Reader, Unsupported
from wasmllm.sandbox.core import plan
from wasmllm.sandbox.core.outline import Outline
from wasmllm.sandbox.core.plan import Builtin, Export, Import, Lifted, Lowered, Options, Plan
from wasmllm.sandbox.core.scope import (
    COMPONENT,
    CORE_INSTANCE,
    CORE_MODULE,
    FUNC,
    INSTANCE,
    TYPE,
    Imported,
    Scope,
    Work,
    read_name,
    read_sort,
)
from wasmllm.sandbox.interface import Offer, describe
from wasmllm.sandbox.types import HandleType

_CORE_FUNC, _CORE_MEMORY = 0x100 + plan.FUNCTION, 0x100 + plan.MEMORY
_CUSTOM, _CORE_TYPES = 0, 3
_RESOURCE = 0x3F
_COMPOSED = "it is composed of several components"
_WORK_FOR_A_FUNCTION = 50

# What follows each code: a type, options, a result, a context's slot, a flag or a memory.
_BUILTINS = {
    0x02: ("resource.new", "t"),
    0x03: ("resource.drop", "t"),
    0x04: ("resource.rep", "t"),
    0x05: ("task.cancel", ""),
    0x06: ("subtask.cancel", "f"),
    0x09: ("task.return", "ro"),
    0x0A: ("context.get", "s"),
    0x0B: ("context.set", "s"),
    0x0C: ("thread.yield", "f"),
    0x0D: ("subtask.drop", ""),
    **{
        first + offset: (f"stream.{name}", operands)
        for first in (0x0E, 0x15)  # A future's are a stream's, but for their type.
        for offset, (name, operands) in enumerate(
            [
                *[("new", "t"), ("read", "to"), ("write", "to")],
                *[("cancel-read", "tf"), ("cancel-write", "tf")],
                *[("drop-readable", "t"), ("drop-writable", "t")],
            ]
        )
    },
    0x1F: ("waitable-set.new", ""),
    0x20: ("waitable-set.wait", "fm"),
    0x21: ("waitable-set.poll", "fm"),
    0x22: ("waitable-set.drop", ""),
    0x23: ("waitable.join", ""),
    0x24: ("backpressure.inc", ""),
    0x25: ("backpressure.dec", ""),
}


@dataclass
class _Parts:
    outlines: list[Outline] = field(default_factory=list)
    sources: list[list[tuple[str, str]]] = field(default_factory=list)
    """For each module, the new names of its imports."""
    used: set[Export] = field(default_factory=set)
    imports: list[Import] = field(default_factory=list)
    types: dict[Export, plan.CoreType] = field(default_factory=dict)
    linked: set[int] = field(default_factory=set)
    destructors: dict[HandleType, Export | None] = field(default_factory=dict)


def take_apart(content: bytes, offer: Offer) -> tuple[list[bytes], Plan]:
    """The modules of a component that wasmtime has validated, and its plan."""
    parts = _Parts()
    exported = _Component(Scope(offer, Work()), parts, None).read(content)
    members = {name: x if isinstance(x, dict) else {name: x} for name, x in exported.items()}
    exports = {
        name: {key: each for key, each in items.items() if isinstance(each, Lifted)}
        for name, items in members.items()
    }
    binaries = [
        outline.rewritten(names, {x for x in outline.exports if Export(number, x) in parts.used})
        for number, (outline, names) in enumerate(zip(parts.outlines, parts.sources, strict=True))
    ]
    return binaries, Plan(parts.imports, exports, parts.types, frozenset(parts.linked))


class _Component:
    """`arguments` are those of a nested one, such as toolchains use to give exports their types."""

    def __init__(self, scope: Scope, parts: _Parts, arguments: dict[str, Any] | None) -> None:
        self._scope, self._spaces = scope, scope.spaces
        self._parts = parts
        self._arguments = arguments
        self._exports: dict[str, Any] = {}

    def read(self, content: bytes | memoryview) -> dict[str, Any]:
        definitions = {
            2: self._core_instance,
            5: self._instance,
            6: self._alias,
            7: self._type,
            8: self._canon,
            10: self._import,
            11: self._export,
        }
        for section, part in binary.sections(content):
            self._scope.work.add(1)
            if section == binary.MODULE_SECTION:
                self._require_top_level()
                self._spaces[CORE_MODULE].append(Outline(part))
            elif section == binary.COMPONENT_SECTION:
                self._require_top_level()
                self._spaces[COMPONENT].append(part)
            elif section in definitions:
                reader = Reader(part)
                self._scope.work.add(count := reader.number())
                for _ in range(count):
                    definitions[section](reader)
            elif section not in (_CUSTOM, _CORE_TYPES):
                raise Unsupported("it has values or a start function")
        return self._exports

    def _require_top_level(self) -> None:
        if self._arguments is not None:
            raise Unsupported(_COMPOSED)

    def _import(self, reader: Reader) -> None:
        name = read_name(reader)
        sort, item = self._scope.declare(reader, "", name)
        if self._arguments is not None:
            item = self._arguments[name]
        else:
            for member in item.values() if isinstance(item, dict) else [item]:
                self._check(member)
        self._spaces[sort].append(item)

    def _check(self, item: object) -> None:
        offer = self._scope.offer
        if isinstance(item, Imported) and (interface := offer.find(item.interface, item.name)):
            what = f"imports {describe(item.interface, item.name)}"
            types.compare(what, item.signature, interface.signature(item.name))

    def _export(self, reader: Reader) -> None:
        name, sort = read_name(reader), read_sort(reader)
        self._exports[name] = item = self._scope.item(sort, reader)
        self._spaces[sort].append(item)
        if reader.byte():  # The type that it is exported as, which validation has compared.
            self._scope.declare(reader, "", name)

    def _alias(self, reader: Reader) -> None:
        sort = read_sort(reader)
        match reader.byte():
            case 0:
                item = self._scope.item(INSTANCE, reader)[reader.name()]
            case 1:
                item = _core_export(self._scope.item(CORE_INSTANCE, reader), reader.name())
            case _ if sort == TYPE:
                item = self._scope.outer_item(sort, reader)
            case _:
                raise Unsupported(_COMPOSED)
        self._spaces[sort].append(item)

    def _type(self, reader: Reader) -> None:
        if reader.peek() != _RESOURCE:
            return self._scope.define_type(reader)
        reader.byte()
        self._require_i32(reader)
        handle = HandleType("the guest", f"resource-{len(self._parts.destructors)}")
        self._parts.destructors[handle] = reader.optional(lambda: self._function(reader))
        self._spaces[TYPE].append(handle)

    def _instance(self, reader: Reader) -> None:
        def item() -> Any:
            self._scope.work.add(1)
            return self._scope.item(read_sort(reader), reader)

        if reader.byte():
            instance = dict(reader.vector(lambda: (read_name(reader), item())))
        else:
            self._require_top_level()
            content = self._scope.item(COMPONENT, reader)
            arguments = dict(reader.vector(lambda: (reader.name(), item())))
            scope = Scope(self._scope.offer, self._scope.work, self._scope)
            instance = _Component(scope, self._parts, arguments).read(content)
        self._spaces[INSTANCE].append(instance)

    def _core_instance(self, reader: Reader) -> None:
        """It is its number in the plan, or a dict if it only gathers the exports of others."""
        self._require_top_level()

        def entry() -> tuple[str, Any]:
            return reader.name(), self._scope.item(0x100 + reader.byte(), reader)

        if reader.byte():
            self._spaces[CORE_INSTANCE].append(dict(reader.vector(entry)))
            return
        outline, parts = self._scope.item(CORE_MODULE, reader), self._parts
        if outline in parts.outlines:
            raise Unsupported("it makes several instances of one module")
        arguments, number, names = dict(reader.vector(entry)), len(parts.outlines), []
        for index, wanted in enumerate(outline.imports):
            source = _core_export(arguments[wanted.module], wanted.name)
            if isinstance(source, Export):
                parts.linked.add(source.instance)
                parts.used.add(source)
                names.append((plan.label(source.instance), source.name))
            else:
                names.append((f"host {number}", str(index)))
                parts.imports.append(Import(*names[-1], outline.types[wanted.detail], source))
        parts.outlines.append(outline)
        parts.sources.append(names)
        self._spaces[CORE_INSTANCE].append(number)

    def _canon(self, reader: Reader) -> None:
        self._require_top_level()
        self._scope.work.add(_WORK_FOR_A_FUNCTION)
        code = reader.byte()
        if code == 0:
            reader.byte()
            function, options = self._function(reader), self._options(reader)
            self._spaces[FUNC].append(Lifted(function, options, self._scope.item(TYPE, reader)))
        elif code == 1:
            reader.byte()
            if not isinstance(imported := self._scope.item(FUNC, reader), Imported):
                raise Unsupported(_COMPOSED)
            lowered = Lowered(imported.interface, imported.name, self._options(reader))
            self._spaces[_CORE_FUNC].append(lowered)
        elif code in _BUILTINS:
            self._spaces[_CORE_FUNC].append(self._builtin(reader, *_BUILTINS[code]))
        else:
            raise Unsupported("it uses threads or error contexts")

    def _builtin(self, reader: Reader, name: str, operands: str) -> Builtin:
        builtin = Builtin(name)
        for operand in operands:
            match operand:
                case "t":
                    kind = self._scope.item(TYPE, reader)
                    destructor = self._parts.destructors.get(kind) if "resource" in name else None
                    builtin = replace(builtin, kind=kind, destructor=destructor)
                case "r":
                    builtin = replace(builtin, kind=self._scope.result(reader))
                case "o":
                    builtin = replace(builtin, options=self._options(reader))
                case "m":
                    builtin = replace(builtin, options=Options(self._memory(reader)))
                case "s":
                    self._require_i32(reader)
                    builtin = replace(builtin, slot=reader.number())
                case "f":  # Async or cancellable. Cancelling never waits here, and is never asked.
                    reader.byte()
        return builtin

    def _options(self, reader: Reader) -> Options:
        found: dict[str, Any] = {}
        for _ in range(reader.number()):
            match code := reader.byte():
                case 0:
                    pass
                case 3:
                    found["memory"] = self._memory(reader)
                case 4 | 5 | 7:
                    name = {4: "realloc", 5: "post_return", 7: "callback"}[code]
                    found[name] = self._function(reader)
                case 6:
                    found["is_async"] = True
                case _:
                    raise Unsupported("its strings are not UTF-8 in linear memory")
        return Options(**found)

    def _function(self, reader: Reader) -> Export:
        export = self._scope.item(_CORE_FUNC, reader)
        if not isinstance(export, Export):
            raise Unsupported("it hands the host one of the host's own functions")
        kind = self._parts.outlines[export.instance].function(export.name)
        assert kind is not None
        self._parts.types[export] = kind
        self._parts.used.add(export)
        return export

    def _memory(self, reader: Reader) -> Export:
        export: Export = self._scope.item(_CORE_MEMORY, reader)
        if not self._parts.outlines[export.instance].has_memory(export.name):
            raise Unsupported("its memory is shared, or has addresses of 64 bits")
        self._parts.used.add(export)
        return export

    @staticmethod
    def _require_i32(reader: Reader) -> None:
        if reader.byte() != 0x7F:
            raise Unsupported("it has handles or contexts of 64 bits")


def _core_export(instance: int | dict[str, Any], name: str) -> Any:
    return instance[name] if isinstance(instance, dict) else Export(instance, name)
