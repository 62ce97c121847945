"""A message's header fields."""

import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping

from wasmllm_sdk import _host

Fields = Mapping[str, str] | Iterable[tuple[str, str]]

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Headers(MutableMapping[str, str]):
    """Names ignore case. The values of a repeated name are read as one, joined by commas."""

    def __init__(self, fields: Fields = ()) -> None:
        self._values: dict[str, list[str]] = {}
        if isinstance(fields, Mapping):
            fields = fields.entries() if isinstance(fields, Headers) else fields.items()
        for name, value in fields:
            self.add(name, value)

    def __getitem__(self, name: str) -> str:
        return ", ".join(self._values[name.lower()])

    def __setitem__(self, name: str, value: str) -> None:
        self._values[_checked(name, value)] = [value]

    def __delitem__(self, name: str) -> None:
        del self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Headers({self.entries()})"

    def add(self, name: str, value: str) -> None:
        """Keep the name's earlier values, as `set-cookie` needs."""
        self._values.setdefault(_checked(name, value), []).append(value)

    def get_all(self, name: str) -> list[str]:
        return list(self._values.get(name.lower(), ()))

    def entries(self) -> list[tuple[str, str]]:
        return [(name, value) for name, values in self._values.items() for value in values]


def _checked(name: str, value: str) -> str:
    if not _NAME.fullmatch(_host.text(name, "a header's name")):
        raise ValueError(f"{name!r:.60} cannot be the name of a header")
    if _CONTROL.search(_host.text(value, f"the header {name}")):
        raise ValueError(f"the header {name} holds a line break or another control character")
    return name.lower()
