"""Reading TOML into typed tables, with errors that name the key and the remedy."""

import codecs
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar, dataclass_transform

import msgspec
from msgspec import Meta, inspect

from wasmllm.errors import ConfigError

MAX_FILE_BYTES = 4 << 20

Count = Annotated[int, Meta(ge=1, le=1 << 48)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]

T = TypeVar("T")

_PASTED = {
    "Zs": "replace it, and any like it, with a plain space",
    "Cf": "it is invisible, so type the line again",
    "Pi": "use straight quotes",
    "Pf": "use straight quotes",
}
"""The remedy for each of these Unicode categories."""


@dataclass_transform(frozen_default=True)
class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every table of a config file."""


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB; is it the right file?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not valid UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text)


def is_stream(path: Path) -> bool:
    """Such as `/dev/stdin` or a shell's `<(...)`, which a second read would find empty."""
    return path.is_fifo() or path.is_char_device()


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {_pasted(text, error) or error}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply; is it the right file?") from None


def _pasted(text: str, error: tomllib.TOMLDecodeError) -> str | None:
    """What a page or a word processor left at the place of the error, where it is hard to see."""
    if not (place := re.search(r"at line (\d+), column (\d+)\)$", str(error))):
        return None
    number, column = map(int, place.groups())
    line = text.split("\n")[number - 1]
    if line.lstrip().startswith(("```", "~~~")):
        return f"line {number} is a Markdown fence; remove it, and the one that pairs with it"
    # The parser points at the start of a value, or at the character itself.
    for offset, character in enumerate(re.split(r"[\"'#]", line[column - 1 :])[0]):
        kind = unicodedata.category(character)
        if not character.isascii() and (remedy := _PASTED.get(kind)):
            name = unicodedata.name(character, "character").lower()
            found = f"a {name} (U+{ord(character):04X})"
            return f"line {number}, column {column + offset} has {found}; {remedy}"
    return None


def convert(data: object, kind: type[T], source: Path | str, key: str = "") -> T:
    """Check `data`, found under `key` of the file `source`, against a table or other type."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem = _explain(data, inspect.type_info(kind), key) or f"{key} {error}".strip()
        raise ConfigError(f"{source}: {problem}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a word that is not among the known ones."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"use one of {', '.join(f'`{name}`' for name in names)}"


def _explain(value: object, kind: inspect.Type, key: str) -> str | None:
    """The first fault under `key`. msgspec's own message hides table names and allowed values."""
    options = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    options = tuple(option for option in options if not isinstance(option, inspect.NoneType))
    tables = [option for option in options if isinstance(option, inspect.StructType)]
    if tables and isinstance(value, dict):
        return _explain_table(value, tables, key)
    for option in options:
        if isinstance(option, inspect.DictType) and isinstance(value, dict):
            return _first(
                _explain(item, option.value_type, _join(key, name)) for name, item in value.items()
            )
        if isinstance(option, inspect.CollectionType) and isinstance(value, list):
            return _first(
                _explain(item, option.item_type, f"{key}[{index}]")
                for index, item in enumerate(value)
            )
    words = [str(word) for o in options if isinstance(o, inspect.LiteralType) for word in o.values]
    if any(_fits(value, option) for option in options):
        return None
    if words:
        return f"`{key}` cannot be {value!r}; {suggest(str(value), words)}"
    return f"`{key}` must be {' or '.join(map(_describe, options))}"


def _explain_table(value: dict[str, Any], tables: list[inspect.StructType], key: str) -> str | None:
    table = tables[0]
    if tag := table.tag_field:
        by_tag = {str(option.tag): option for option in tables}
        if tag in value or len(tables) > 1:
            if (word := str(value.get(tag, ""))) not in by_tag:
                return f"`{_join(key, tag)}` cannot be {word!r}; {suggest(word, by_tag)}"
            table = by_tag[word]
    fields = {field.encode_name: field for field in table.fields}
    for name in value:
        if table.forbid_unknown_fields and name not in fields and name != tag:
            return f"unknown key `{_join(key, name)}`; {suggest(name, fields)}"
    for name, field in fields.items():
        if name not in value:
            if field.required:
                return f"`{_join(key, name)}` is missing; add it"
        elif problem := _explain(value[name], field.type, _join(key, name)):
            return problem
    return None


def _fits(value: object, kind: inspect.Type) -> bool:
    match kind:
        case inspect.LiteralType():
            return value in kind.values
        case inspect.BoolType():
            return isinstance(value, bool)
        case inspect.StrType():
            return isinstance(value, str)
        case inspect.IntType() | inspect.FloatType():
            whole = isinstance(kind, inspect.IntType)
            if isinstance(value, bool) or not isinstance(value, int if whole else int | float):
                return False
            assert isinstance(value, int | float)
            return (
                (kind.gt is None or value > kind.gt)
                and (kind.ge is None or value >= kind.ge)
                and (kind.le is None or value <= kind.le)
            )
        case inspect.StructType() | inspect.DictType() | inspect.CollectionType():
            return False
    return True


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "a string in quotes"
        case inspect.IntType() | inspect.FloatType():
            bounds = {"above": kind.gt, "at least": kind.ge, "at most": kind.le}
            limits = [f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None]
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return ", ".join([noun, *limits])
        case inspect.CollectionType():
            return "a list"
    return "a table"


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)


def _join(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name
