"""Checks on what goes to the host. The bindings abort the guest on a value of the wrong type."""

import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from wasmllm_sdk.llm._errors import InvalidInputError


def unsigned(value: Any, name: str, bits: int = 32) -> int:
    try:
        if 0 <= (number := operator.index(value)) < 1 << bits:
            return number
    except TypeError:
        pass
    raise InvalidInputError(
        f"{name} must be a whole number from 0 to {(1 << bits) - 1}, not {value!r:.40}"
    )


def real(value: Any, name: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, OverflowError):
        pass
    raise InvalidInputError(f"{name} must be a number, not {value!r:.40}")


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidInputError(f"{name} must be a string, not {type(value).__name__}")
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError:
        raise InvalidInputError(f"{name} holds half of a surrogate pair; remove it") from None
    return value


def switch(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidInputError(f"{name} must be True or False, not {value!r:.40}")
    return value


def json_object(value: object, name: str) -> str:
    try:
        if isinstance(value, Mapping):
            return json.dumps(dict(value))
    except (TypeError, ValueError):
        pass
    raise InvalidInputError(f"{name} must be a dict of what JSON can hold")


def items(values: object, name: str) -> list[Any]:
    if not isinstance(values, Iterable):
        raise InvalidInputError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def texts(values: object, name: str) -> list[str]:
    """A lone string is one text, never a list of its characters."""
    listed = [values] if isinstance(values, str) else items(values, name)
    return [text(value, f"each of {name}") for value in listed]


def token_ids(values: object) -> list[int]:
    return [unsigned(value, "a token id") for value in items(values, "tokens")]
