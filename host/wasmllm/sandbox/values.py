"""The Python forms of the WIT values that have no built-in one.

| WIT | From a guest | To a guest |
|---|---|---|
| record | `Record` | a dict or an object, with snake_case names |
| variant | `Variant` | `Variant`, or the bare name of a case without payload |
| enum, flags | the name; a frozenset of names | the name; any collection of names |
| option | None or the value | the same |
| result | `Ok` or `Err` | `Err`, returned or raised; anything else is the ok value |
| list | a list; bytes for `list<u8>` | a sequence, or a numpy array of numbers |
| resource | the host's object | the host's object |
| stream, future | a `Stream` | a `Source`, such as `Items`; for a future, `Pending` |
"""

import keyword
from types import SimpleNamespace
from typing import Any, NamedTuple


class Record(SimpleNamespace):
    """A record's fields as attributes."""


class Variant(NamedTuple):
    case: str
    value: Any = None


class Ok(NamedTuple):
    """Needed towards a guest only where None would be ambiguous, as in `option<result>`."""

    value: Any = None


class Err(Exception):
    """The error case of a result."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


def python_name(wit_name: str) -> str:
    name = wit_name.replace("-", "_").lower()
    return f"{name}_" if keyword.iskeyword(name) else name
