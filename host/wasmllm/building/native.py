"""Finding, before a build, the packages that cannot do without machine code.

Many have a compiled module only for speed, with Python to fall back on. Those work in a guest.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from wasmllm.building.source import parse, top_level

_Name = tuple[str, ...]

_PYDANTIC = (
    "Use dataclasses, which `llm.extract` and tools take, or put `pydantic<2` in requirements.txt"
)
_INSTEAD = {
    "aiohttp": "Use httpx",
    "fastapi": "Use Starlette, or put `fastapi<0.119` and `pydantic<2` in requirements.txt",
    "lxml": "Use `xml.etree` or `html.parser`",
    "numpy": "Use `array` and `math.sumprod`, or search vectors in SQLite",
    "orjson": "Use `json`",
    "pandas": "Use `csv`, or SQLite",
    "pil": "Give an image's bytes to `llm.Image` as they are",
    "pydantic": _PYDANTIC,
    "pydantic-core": _PYDANTIC,
    "regex": "Use `re`",
    "tiktoken": "Use `llm.count_tokens`",
    "tokenizers": "Use `llm.tokenize`",
    "uvloop": "`http.serve` needs no server, so take uvicorn out of requirements.txt",
}
_OTHERWISE = "Use a pure-Python package, or do that work in a service that the app calls over HTTP"


def among_requirements(folder: Path) -> str | None:
    """What to say of the first such package in `folder`, if it has one."""
    installed = _installed(folder)
    needs = {name: [x for x, _ in _needs(each)] for name, each in installed.items()}
    for name in installed:
        if any(_needs_native_code(folder, module) for module in _compiled(installed[name])):
            chain = [name]
            while users := [x for x in needs if chain[-1] in needs[x] and x not in chain]:
                chain.append(users[0])
            return _refusal(chain)
    return None


def among_imports(folder: Path, modules: Iterable[str]) -> str | None:
    """Likewise where only `modules` and their own halves count.

    A package that pins another exactly, as pydantic does its core, is taken to be one with it.
    """
    names = sorted(modules)
    for module in dict.fromkeys(map(top_level, names)):
        if _needs_native_code(folder, module, names):
            return _refusal([canonicalize_name(module)])
        for package in distributions(name=module, path=[str(folder)]):
            for name in (name for name, is_pinned in _needs(package) if is_pinned):
                if _needs_native_code(folder, name.replace("-", "_")):
                    return _refusal([name, canonicalize_name(module)])
    return None


def of_missing(folders: Sequence[Path], module: str) -> str | None:
    """Likewise for a module that a build did not find."""
    is_native = any(_is_machine_code(folder.joinpath(*module.split("."))) for folder in folders)
    return _refusal([canonicalize_name(top_level(module))]) if is_native else None


def _refusal(chain: Sequence[str]) -> str:
    """From the package up to the one that the app asked for."""
    users = f", which {' and so '.join(chain[1:])} needs," if chain[1:] else ""
    remedy = next((_INSTEAD[name] for name in reversed(chain) if name in _INSTEAD), _OTHERWISE)
    return f"{chain[0]}{users} has native code, and a guest runs only pure Python. {remedy}"


def _installed(folder: Path) -> dict[str, Distribution]:
    found = {canonicalize_name(each.name): each for each in distributions(path=[str(folder)])}
    return dict(sorted(found.items()))


def _needs(package: Distribution) -> Iterator[tuple[str, bool]]:
    for text in package.requires or ():
        try:
            needed = Requirement(text)
        except InvalidRequirement:
            continue
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            yield canonicalize_name(needed.name), any(x.operator == "==" for x in needed.specifier)


def _compiled(package: Distribution) -> set[str]:
    """Its top-level packages that hold compiled modules. A lone module may be a mere helper."""
    files = [file for file in package.files or () if file.suffix == ".so"]
    inside = {file.parts[0] for file in files if file.parts[1:]}
    has_python = any(file.suffix == ".py" for file in package.files or ())
    return inside if has_python else inside | {top_level(file.name) for file in files}


def _is_machine_code(module: Path) -> bool:
    if module.with_name(f"{module.name}.py").is_file():
        return False
    files = list(module.parent.glob(f"{module.name}.*so"))
    for file in files:
        with file.open("rb") as opened:
            if opened.read(4) == b"\0asm":  # componentize-py links these in.
                return False
    return bool(files)


def _needs_native_code(folder: Path, package: str, imported: Iterable[str] = ()) -> bool:
    """Whether importing it, and those parts of it, comes to a compiled module of its own."""
    if not _is_machine_code(folder / package) and not any((folder / package).rglob("*.so")):
        return False
    unread: list[_Name] = [(package,), *(tuple(name.split(".")) for name in imported)]
    seen = set()
    while unread:
        if (parts := unread.pop()) in seen or parts[:1] != (package,):
            continue
        seen.add(parts)
        module = folder.joinpath(*parts)
        if (file := module / "__init__.py").is_file():
            inside: _Name = parts
        elif _is_machine_code(module):
            return True
        else:
            file, inside = module.with_name(f"{module.name}.py"), parts[:-1]
        unread += [parts[:-1], *_certain_imports(parse(file).body, inside)]
    return False


def _certain_imports(body: Sequence[ast.stmt], package: _Name) -> Iterator[_Name]:
    for statement in body:
        match statement:
            case ast.Import(names):
                yield from (tuple(alias.name.split(".")) for alias in names)
            case ast.ImportFrom(module, names, level):
                start = package[: len(package) - level + 1] if level else ()
                start += tuple(module.split(".")) if module else ()
                yield from (start, *((*start, x.name) for x in names if x.name != "*"))
            case ast.Try(tried, caught) if all(isinstance(x.body[-1], ast.Raise) for x in caught):
                yield from _certain_imports(tried, package)
            case ast.If(_, [ast.Expr() | ast.Pass() | ast.Raise()], otherwise):
                yield from _certain_imports(otherwise, package)
