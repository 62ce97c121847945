"""Headers and trailers."""

import re
from collections.abc import Container, Iterable

from wasmllm.sandbox import Err, Guest, LimitExceeded, Trap

Entry = tuple[str, bytes]

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
FORBIDDEN = frozenset(
    (
        *("connection", "host", "http2-settings", "keep-alive", "proxy-authenticate"),
        *("proxy-authorization", "proxy-connection", "transfer-encoding", "upgrade"),
    )
)
"""They describe one connection, which is the host's business. Wasmtime forbids the same."""

_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_ENTRY_BYTES = 32
"""What an entry counts beside its text, as in HTTP/2."""
_HOST_BYTES_PER_BYTE = 5
"""Python's objects for the smallest entry are this much larger than what it counts."""


def is_among(name: str, known: Container[str]) -> bool:
    """Of standard names, in lower case. A guest's may have many MiB."""
    return name[:64].lower() in known


def received(headers: Iterable[tuple[bytes, bytes]]) -> list[Entry]:
    """Headers from the wire, without those that a guest could not pass on."""
    entries = ((name.decode("latin-1").lower(), value) for name, value in headers)
    return [entry for entry in entries if entry[0] not in FORBIDDEN]


class Fields:
    def __init__(self, guest: Guest, entries: list[Entry], *, mutable: bool = False) -> None:
        self._guest = guest
        self._entries = entries
        self._mutable = mutable
        self._charge = guest.charge()
        if mutable:
            self._replace(entries)

    @classmethod
    def checked(cls, guest: Guest, entries: list[Entry]) -> "Fields":
        _check(guest, entries)
        return cls(guest, entries, mutable=True)

    @classmethod
    def lenient(cls, guest: Guest, entries: Iterable[Entry]) -> "Fields":
        """For interfaces that cannot refuse a header: those of the connection are left out."""
        try:
            return cls.checked(guest, [x for x in entries if not is_among(x[0], FORBIDDEN)])
        except Err:
            raise Trap("it gave a header with a malformed name, or a control character") from None

    def get(self, name: str) -> list[bytes]:
        wanted = self._key(name)
        return [value for key, value in self._entries if key.lower() == wanted]

    def has(self, name: str) -> bool:
        return bool(self.get(name))

    def set(self, name: str, values: list[bytes]) -> None:
        _check(self._guest, ((name, value) for value in values or [b""]))
        replaced = self._key(name)
        others = [entry for entry in self._entries if entry[0].lower() != replaced]
        self._replace(others + [(name, value) for value in values])

    def delete(self, name: str) -> None:
        self.set(name, [])

    def get_and_delete(self, name: str) -> list[bytes]:
        values = self.get(name)
        self.delete(name)
        return values

    def append(self, name: str, value: bytes) -> None:
        _check(self._guest, [(name, value)])
        self._replace([*self._entries, (name, value)])

    def entries(self) -> list[Entry]:
        return self._entries

    copy_all = entries

    def clone(self) -> "Fields":
        return Fields(self._guest, self._entries, mutable=True)

    def view(self) -> "Fields":
        view = Fields(self._guest, self._entries)
        view._charge = self._charge  # Keeps the entries charged for as long as the view holds them.
        return view

    def content_length(self) -> int | None:
        values = {value.strip() for value in self.get("content-length")}
        length = values.pop() if len(values) == 1 else b""
        return int(length) if length.isdigit() and len(length) < 20 else None

    def on_the_wire(self) -> list[tuple[bytes, bytes]]:
        """With at most one content-length, and that one valid, as it frames the message."""
        headers = [
            (name.encode(), value.strip(b" \t"))
            for name, value in self._entries
            if name.lower() != "content-length"
        ]
        if (length := self.content_length()) is not None:
            headers.append((b"content-length", b"%d" % length))
        return headers

    def _key(self, name: str) -> str | None:
        """None for a name that no entry can have."""
        fits = len(name) <= self._guest.limits.headers_kib << 10
        return name.lower() if fits and name.isascii() else None

    def _replace(self, entries: list[Entry]) -> None:
        """Lists of entries are shared between copies and views, so none is changed in place."""
        if not self._mutable:
            raise Err("immutable")
        size = sum(len(name) + len(value) + _ENTRY_BYTES for name, value in entries)
        if size > self._guest.limits.headers_kib << 10:
            raise LimitExceeded(
                f"it made {size >> 10} KiB of headers; send fewer, or raise `limits.headers_kib`"
            )
        self._charge.resize(size * _HOST_BYTES_PER_BYTE)
        self._entries = entries


def _check(guest: Guest, entries: Iterable[Entry]) -> None:
    """A pattern holds the GIL, so this reads only as much as `_replace` will accept."""
    left = guest.limits.headers_kib << 10
    for name, value in entries:
        if not TOKEN.fullmatch(name, 0, left) or _CONTROL.search(value, 0, left):
            raise Err("invalid-syntax")
        if is_among(name, FORBIDDEN):
            raise Err("forbidden")
        if (left := left - len(name) - len(value) - _ENTRY_BYTES) <= 0:
            return
