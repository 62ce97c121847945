"""Python types to JSON Schema, and JSON values back to those types."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from datetime import date, datetime, time
from enum import Enum
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

Schema = dict[str, Any]

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_FORMATS: dict[Any, str] = {date: "date", datetime: "date-time", time: "time"}


def json_schema(kind: Any) -> Schema:
    """The schema of a dataclass, or of any type that its fields may have.

    Those are str, int, float, bool, None, Any, Literal, enums, lists, tuples, dicts with string
    keys, unions, dates, times, dataclasses and TypedDicts. In `Annotated`, a string is a
    description and a dict adds keywords: `Annotated[int, {"minimum": 0}]`.
    """
    builder = _Builder()
    return builder.finish(builder.schema(kind))


def parameters_schema(function: Callable[..., object]) -> Schema:
    builder = _Builder()
    return builder.finish(builder.parameters(function))


class _Builder:
    """Writes a dataclass in place, which small models follow best, unless it contains itself."""

    def __init__(self) -> None:
        self._open: set[type] = set()
        self._recursive: dict[type, str] = {}
        self._definitions: dict[str, Schema] = {}

    def finish(self, schema: Schema) -> Schema:
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def schema(self, kind: Any) -> Schema:
        origin, arguments = get_origin(kind) or kind or NoneType, get_args(kind)
        if origin is Annotated:
            schema = dict(self.schema(arguments[0]))
            for note in arguments[1:]:
                if isinstance(note, str | Mapping):
                    schema.update({"description": note} if isinstance(note, str) else note)
            return schema
        if origin is Any:
            return {}
        if origin in _SCALARS:
            return {"type": _SCALARS[origin]}
        if origin in _FORMATS:
            return {"type": "string", "format": _FORMATS[origin]}
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin in (Union, UnionType):
            return {"anyOf": [self.schema(option) for option in arguments]}
        if origin is tuple and arguments and arguments[-1] is not ...:
            places = [self.schema(item) for item in arguments]
            return {"type": "array", "prefixItems": places, "items": False, "minItems": len(places)}
        if origin in (list, tuple):
            return {"type": "array", "items": self.schema(arguments[0] if arguments else Any)}
        if origin is dict and arguments[:1] in ((), (str,)):
            values = self.schema(arguments[1] if arguments else Any)
            return {"type": "object", "additionalProperties": values}
        if isinstance(kind, type) and issubclass(kind, Enum):
            return {"enum": [member.value for member in kind]}
        if isinstance(kind, type) and (is_dataclass(kind) or _is_typed_dict(kind)):
            return self._dataclass(kind)
        raise TypeError(f"{kind!r} has no JSON form; see json_schema for the types that have one")

    def parameters(self, function: Callable[..., object]) -> Schema:
        parameters = _parameters(function)
        return {
            "type": "object",
            "properties": {name: self.schema(kind) for name, (kind, _) in parameters.items()},
            "required": [name for name, (_, required) in parameters.items() if required],
            "additionalProperties": False,
        }

    def _dataclass(self, kind: type) -> Schema:
        if kind in self._open:
            name = self._recursive.setdefault(kind, f"{kind.__name__}{len(self._recursive)}")
            return {"$ref": f"#/$defs/{name}"}
        self._open.add(kind)
        schema = self.parameters(kind)
        self._open.remove(kind)
        if kind in self._recursive:
            self._definitions[self._recursive[kind]] = schema
        return schema


def _parameters(function: Callable[..., object]) -> dict[str, tuple[Any, bool]]:
    """The type of each named parameter or key, and whether it is required."""
    own_name = {function.__name__: function} if isinstance(function, type) else None
    hints = get_type_hints(function, localns=own_name, include_extras=True)
    if _is_typed_dict(function):
        required = vars(function)["__required_keys__"]
        return {name: _key(hint, name in required) for name, hint in hints.items()}
    return {
        name: (hints.get(name, Any), parameter.default is parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def _is_typed_dict(kind: object) -> bool:
    """`typing.is_typeddict` does not know those of typing_extensions."""
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def _key(hint: Any, is_required: bool) -> tuple[Any, bool]:
    """A TypedDict cannot see these marks itself where annotations are strings."""
    origin = get_origin(hint)
    if origin in (Required, NotRequired):
        return _key(get_args(hint)[0], origin is Required)
    if getattr(origin, "_name", None) == "ReadOnly":
        return _key(get_args(hint)[0], is_required)
    if origin is Annotated:
        kind, is_required = _key(get_args(hint)[0], is_required)
        return Annotated[(kind, *get_args(hint)[1:])], is_required
    return hint, is_required


def from_json(kind: Any, value: Any) -> Any:
    """`value` as an instance of `kind`. Raises ValueError if it has another shape."""
    origin, arguments = get_origin(kind) or kind or NoneType, get_args(kind)
    if origin is Annotated:
        return from_json(arguments[0], value)
    if origin is Any or (origin in _SCALARS and type(value) is origin):
        return value
    if origin is Literal and value in arguments:
        return value
    if origin in _FORMATS and isinstance(value, str):
        return kind.fromisoformat(value.upper())
    if origin is float and type(value) is int:
        return float(value)
    if origin is int and type(value) is float and value.is_integer():
        return int(value)
    if origin in (Union, UnionType):
        if type(value) in _SCALARS and type(value) in arguments:
            return value
        for option in arguments:
            try:
                return from_json(option, value)
            except ValueError:
                continue
    if origin in (list, tuple) and isinstance(value, list):
        if origin is tuple and arguments and arguments[-1] is not ...:
            return tuple(from_json(*pair) for pair in zip(arguments, value, strict=True))
        return origin(from_json(arguments[0] if arguments else Any, item) for item in value)
    if origin is dict and isinstance(value, dict):
        values = arguments[1] if arguments else Any
        return {key: from_json(values, item) for key, item in value.items()}
    if isinstance(origin, type) and issubclass(origin, Enum):
        return origin(value)
    if (is_dataclass(origin) or _is_typed_dict(origin)) and isinstance(value, dict):
        return origin(**arguments_from_json(origin, value))
    raise ValueError(f"{value!r:.80} is not a {kind!r}")


def arguments_from_json(
    function: Callable[..., object], values: Mapping[str, Any]
) -> dict[str, Any]:
    parameters = _parameters(function)
    required = {name for name, (_, needed) in parameters.items() if needed}
    if not required <= values.keys() <= parameters.keys():
        raise ValueError(f"{function.__name__} takes {list(parameters)}, not {list(values)}")
    return {name: from_json(parameters[name][0], value) for name, value in values.items()}
