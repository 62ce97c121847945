"""What an app's source says that it needs. It is read, never run."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wasmllm.errors import ComponentError

SDK = "wasmllm_sdk"

_BUILT_IN = sys.stdlib_module_names | {SDK}
_IMPORTERS = ("import_module", "__import__")
_HIDDEN_IMPORTS = {"strptime": "_strptime"}
"""Functions that import a large module when they are first called."""


@dataclass(frozen=True)
class Source:
    path: Path
    world: str
    """A file that imports the SDK's `http` answers requests, and one with `cron` runs jobs too."""
    own_modules: frozenset[str]
    """The modules and packages beside it that it can come to import, and its own."""
    libraries: frozenset[str]
    """The full names of all else that those import. Some name an attribute, and no module."""
    required: frozenset[str]
    """Those of them that are in `packages`, and are imported whatever happens."""

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    @property
    def packages(self) -> list[str]:
        """The top-level names of the libraries that come with neither Python nor the SDK."""
        return sorted({top_level(x) for x in self.libraries} - _BUILT_IN)


def top_level(module: str) -> str:
    return module.partition(".")[0]


def read_source(path: Path) -> Source:
    if not path.is_file():
        raise ComponentError(f"there is no file {path}; check the path")
    if path.suffix != ".py":
        raise ComponentError(f"{path} is not a Python file; name the app's .py file")
    if "." in path.stem or path.stem in _BUILT_IN:
        raise ComponentError(
            f"Python cannot import {path.name} under that name; rename it, to app.py for example"
        )
    own, libraries, required = {path.stem: True}, set(), set()
    unread = [(path, True)]
    while unread:
        file, is_reached = unread.pop()
        for name, is_certain in _imports(parse(file), is_reached):
            if (top := top_level(name)) in own and own[top] >= is_certain:
                continue
            if files := _own_files(path.parent, top):
                own[top] = is_certain
                # A package's file may be one that nothing imports, such as a test.
                first = path.with_name(f"{top}.py"), path.with_name(top) / "__init__.py"
                unread += [(each, is_certain and each in first) for each in files]
            else:
                libraries.add(name)
                required.update([name] if is_certain and top not in _BUILT_IN else [])
    imported = [name for name, _ in _imports(parse(path), True)]
    worlds = (x for x in ("cron", "http") if any(y.startswith(f"{SDK}.{x}") for y in imported))
    world = next(worlds, "command")
    return Source(path, world, frozenset(own), frozenset(libraries), frozenset(required))


def parse(file: Path) -> ast.Module:
    """Guests run a newer Python than the host may. Of a file that it cannot parse, the lines that
    import still count; if there is a real fault, the build gives it with its place.
    """
    try:
        content = file.read_bytes()
    except OSError:
        content = b""
    if tree := _parsed(content):
        return tree
    lines = (line.strip() for line in content.splitlines() if b"import " in line)
    trees = (_parsed(line + b"_)" if line.endswith(b"(") else line) for line in lines)
    found = [statement for tree in trees if tree for statement in tree.body]
    return ast.Module([ast.If(ast.Constant(True), found, [])], [])


def _parsed(content: bytes) -> ast.Module | None:
    try:
        return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _own_files(folder: Path, name: str) -> list[Path]:
    if name in _BUILT_IN or not name.isidentifier():
        return []
    package, module = folder / name, folder / f"{name}.py"
    if module.is_file() and not (package / "__init__.py").is_file():
        return [module]
    return sorted(package.rglob("*.py")) if package.is_dir() else []


def _imports(node: ast.AST, is_certain: bool) -> Iterator[tuple[str, bool]]:
    unread = [(node, is_certain)]
    while unread:
        node, is_certain = unread.pop()
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Import(names):
                yield from ((alias.name, is_certain) for alias in names)
            case ast.ImportFrom(str(module), names, 0):
                yield module, is_certain
                yield from ((f"{module}.{alias.name}", is_certain) for alias in names)
            case ast.Call(
                ast.Name(function) | ast.Attribute(_, function),
                [ast.Constant(str(name)) | ast.JoinedStr([ast.Constant(str(name)), *_]), *_],
            ) if function in _IMPORTERS and top_level(name):
                yield name.rstrip("."), False
            case ast.Attribute(_, attribute) if attribute in _HIDDEN_IMPORTS:
                yield _HIDDEN_IMPORTS[attribute], False
            case ast.AsyncFunctionDef():
                yield "asyncio", False
            case ast.If(
                ast.Name("TYPE_CHECKING")
                | ast.Attribute(_, "TYPE_CHECKING")
                | ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])
            ):
                children = [*node.orelse]
        is_certain = is_certain and not isinstance(node, ast.If | ast.Try | ast.TryStar)
        unread += ((child, is_certain) for child in children)
