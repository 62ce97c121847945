"""Reads interfaces from WIT files, so that the host expects exactly what guests are built from.

The files are the project's own, and real guests are checked against them, so this reader only has
to understand them. Feature gates are skipped, as is all of a world but its own functions.
"""

import functools
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from wasmllm.sandbox import types
from wasmllm.sandbox.types import HandleType, Signature, Type
from wasmllm.sandbox.versions import lineage

WIT_DIRECTORY = Path(__file__).parent.parent / "wit"

_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|@(?:since|unstable|deprecated)\([^)]*\)", re.DOTALL)
_TOKEN = re.compile(r"->|@[\w+-]+(?:\.[\w+-]+)*|%?\w+(?:-\w+)*|\S")

T = TypeVar("T")
Later = Callable[[], T]
"""WIT may use a name before declaring it, so types are built only once every file is read."""


@dataclass(frozen=True)
class Declaration:
    """One interface. Functions have their names in a binary, such as `[method]fields.get`."""

    types: dict[str, Later[Type]] = field(default_factory=dict)
    functions: dict[str, Later[Signature]] = field(default_factory=dict)


@functools.cache
def declarations() -> Mapping[str, Declaration]:
    """Every interface under wit/, by its full name.

    A function that a world exports by itself counts as an interface of the same name.
    """
    packages: dict[Path, list[str]] = {}
    for path in sorted(WIT_DIRECTORY.resolve().rglob("*.wit")):
        packages.setdefault(path.parent, []).append(path.read_text(encoding="utf-8"))
    return parse("\n".join(files) for files in packages.values())


def parse(packages: Iterable[str]) -> dict[str, Declaration]:
    interfaces: dict[str, Declaration] = {}
    for text in packages:
        try:
            _Package(text, interfaces).read()
        except (IndexError, RecursionError):
            raise SyntaxError("a WIT package ends too early, or is nested too deep") from None
    return interfaces


def _resolve(scope: Declaration | None, name: str) -> Type:
    if scope is None or name not in scope.types:
        raise SyntaxError(f"the WIT type `{name}` is not declared")
    try:
        return scope.types[name]()
    except RecursionError:
        raise SyntaxError(f"the WIT type `{name}` contains itself") from None


class _Package:
    def __init__(self, text: str, interfaces: dict[str, Declaration]) -> None:
        text = _IGNORED.sub("", text)
        header = re.search(r"\bpackage\s+([^@;\s]+)([^;\s]*)", text)
        if header is None:
            raise SyntaxError("a WIT directory has no `package` line")
        self._package, self._version = header.groups()
        self._tokens: deque[str] = deque(_TOKEN.findall(text))
        self._interfaces = interfaces
        self._scope = Declaration()

    def read(self) -> None:
        while self._tokens:
            if self._accept("interface"):
                self._interface(f"{self._package}/{self._name()}{self._version}")
            elif self._accept("world"):
                self._world()
            else:
                self._expect("package")
                self._until(";")

    def _interface(self, interface: str) -> None:
        self._scope = self._interfaces[interface] = Declaration()
        self._expect("{")
        while not self._accept("}"):
            word = self._tokens.popleft()
            if word == "use":
                self._use()
            elif word == "resource":
                self._resource(HandleType(lineage(interface), self._name()))
            elif word in ("type", "record", "variant", "enum", "flags"):
                name = self._name()
                self._scope.types[name] = functools.cache(self._definition(word))
            else:
                self._expect(":")
                self._function_keyword()
                self._scope.functions[word.lstrip("%")] = self._signature()

    def _world(self) -> None:
        self._scope, depth = Declaration(), 1
        self._until("{")
        while depth:
            word = self._tokens.popleft()
            if word == "use":
                self._use()
            elif word == "export" and (self._tokens[1], self._tokens[2]) == (":", "func"):
                name = self._until(":")
                self._function_keyword()
                self._interfaces[name] = Declaration(functions={name: self._signature()})
            else:
                depth += {"{": 1, "}": -1}.get(word, 0)

    def _use(self) -> None:
        origin = self._until(".")
        if ":" not in origin:
            origin = f"{self._package}/{origin}{self._version}"

        def one() -> None:
            name = self._name()
            alias = self._name() if self._accept("as") else name
            self._scope.types[alias] = lambda: _resolve(self._interfaces.get(origin), name)

        self._items("{}", one)
        self._expect(";")

    def _resource(self, handle: HandleType) -> None:
        self._scope.types[handle.name] = lambda: handle
        if self._accept(";"):
            return
        self._expect("{")
        while not self._accept("}"):
            if self._accept("constructor"):
                name, signature = f"[constructor]{handle.name}", self._signature(result=handle)
            else:
                member = f"{handle.name}.{self._name()}"
                self._expect(":")
                static = self._accept("static")
                self._function_keyword()
                name = f"[static]{member}" if static else f"[method]{member}"
                signature = self._signature(() if static else (replace(handle, owned=False),))
            self._scope.functions[name] = signature

    def _function_keyword(self) -> None:
        """Whether a call blocks is the caller's choice, so `async` changes no type here."""
        self._accept("async")
        self._expect("func")

    def _signature(
        self, receiver: tuple[Type, ...] = (), result: Type | None = None
    ) -> Later[Signature]:
        parameters = self._items("()", self._field)
        declared: Later[Type | None] = self._type() if self._accept("->") else lambda: result
        self._expect(";")
        return lambda: Signature((*receiver, *(kind() for _, kind in parameters)), declared())

    def _definition(self, word: str) -> Later[Type]:
        if word == "type":
            self._expect("=")
            aliased = self._type()
            self._expect(";")
            return aliased
        if word == "record":
            fields = self._items("{}", self._field)
            return lambda: types.RecordType(tuple((name, kind()) for name, kind in fields))
        if word == "variant":
            cases = self._items("{}", self._case)
            return lambda: types.VariantType(tuple((name, kind()) for name, kind in cases))
        names = tuple(self._items("{}", self._name))
        return lambda: types.EnumType(names) if word == "enum" else types.FlagsType(names)

    def _field(self) -> tuple[str, Later[Type]]:
        name = self._name()
        self._expect(":")
        return name, self._type()

    def _case(self) -> tuple[str, Later[Type | None]]:
        name = self._name()
        return name, self._items("()", self._type)[0] if self._tokens[0] == "(" else lambda: None

    def _type(self) -> Later[Type]:
        word, scope = self._tokens.popleft(), self._scope
        inner = self._items("<>", self._type) if self._tokens[0] == "<" else []

        def build() -> Type:
            match word, [kind() for kind in inner]:
                case "list", [element]:
                    return types.ListType(element)
                case "option", [payload]:
                    return types.OptionType(payload)
                case "tuple", elements:
                    return types.TupleType(tuple(elements))
                case "result", sides:
                    ok, err, *_ = (None if side == "_" else side for side in (*sides, "_", "_"))
                    return types.ResultType(ok, err)
                case "stream" | "future", elements:
                    return types.StreamType(next(iter(elements), None), word == "future")
                case "own" | "borrow", [HandleType() as handle]:
                    return replace(handle, owned=word == "own")
            if word in types.PRIMITIVES or word == "_":
                return word
            return _resolve(scope, word.lstrip("%"))

        return build

    def _items(self, brackets: str, item: Callable[[], T]) -> list[T]:
        self._expect(brackets[0])
        items = []
        while not self._accept(brackets[1]):
            items.append(item())
            self._accept(",")
        return items

    def _until(self, end: str) -> str:
        return "".join(iter(self._tokens.popleft, end)).replace("%", "")

    def _name(self) -> str:
        return self._tokens.popleft().lstrip("%")

    def _accept(self, token: str) -> bool:
        if found := self._tokens[0] == token:
            self._tokens.popleft()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            near = " ".join(list(self._tokens)[:8])
            raise SyntaxError(f"in the WIT of {self._package}: expected `{token}` before `{near}`")
