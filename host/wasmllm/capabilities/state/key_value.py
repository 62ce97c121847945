"""Key-value stores: Spin's interface in its three versions, and wasi:keyvalue."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wasmllm.capabilities.state.database import Database, Session
from wasmllm.capabilities.state.labels import Labels
from wasmllm.sandbox import Err, Guest, Interface, Items, Pending, Variant
from wasmllm.sql.connection import StateError, size_of

SCHEMA = """CREATE TABLE IF NOT EXISTS spin_key_value (
    store TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (store, key)
)"""
KEYS_A_PAGE = 1000

_ONE = "FROM spin_key_value WHERE store = ? AND key = ?"
_KEYS = "SELECT key FROM spin_key_value WHERE store = ?"


@dataclass(frozen=True)
class Store:
    session: Session
    label: str

    def get(self, key: str) -> bytes | None:
        _, rows = self.session.execute(f"SELECT CAST(value AS BLOB) {_ONE}", (self.label, key))
        return rows[0][0] if rows else None

    def set(self, key: str, value: bytes) -> None:
        statement = "INSERT OR REPLACE INTO spin_key_value (store, key, value) VALUES (?, ?, ?)"
        self.session.execute(statement, (self.label, key, value))

    def delete(self, key: str) -> None:
        self.session.execute(f"DELETE {_ONE}", (self.label, key))

    def exists(self, key: str) -> bool:
        return bool(self.session.execute(f"SELECT 1 {_ONE}", (self.label, key))[1])

    def get_keys(self) -> list[str]:
        return [key for (key,) in self.session.execute(_KEYS, (self.label,))[1]]

    def list_keys(self, cursor: str | None) -> dict[str, object]:
        """The cursor is the first key of the next page."""
        statement = f"{_KEYS} AND key >= ? ORDER BY key LIMIT {KEYS_A_PAGE + 1}"
        keys = [key for (key,) in self.session.execute(statement, (self.label, cursor or ""))[1]]
        return {"cursor": keys.pop() if len(keys) > KEYS_A_PAGE else None, "keys": keys}


@dataclass(frozen=True)
class StreamingStore(Store):
    """That of `spin:key-value` 3, which lists its keys in a stream."""

    def get_keys(self) -> Any:
        try:
            keys = super().get_keys()
        except StateError as error:
            failure = Err(_other(error))
            return Items(()), Pending(result=lambda: failure)
        return self.session.stream(keys, keys), Pending()


class Snapshot:
    """wasi:keyvalue's `cas`."""

    def __init__(self, guest: Guest, store: Store, key: str) -> None:
        self.store, self.key, self.value = store, key, store.get(key)
        self._charge = guest.charge(size_of((key, self.value)))

    def current(self) -> bytes | None:
        return self.value


class KeyValue:
    def __init__(
        self, guest: Guest, stores: Mapping[str, Database], connect: Callable[[Database], Session]
    ) -> None:
        self._guest, self._connect = guest, connect
        self._labels = Labels(guest, "key_value_stores", stores)
        self._sessions: dict[Database, Session] = {}

    def open(self, label: str) -> Store:
        database = self._labels.require(label)
        if database not in self._sessions:
            self._sessions[database] = self._connect(database)
        return Store(self._sessions[database], label)

    store_open = open

    def increment(self, store: Store, key: str, delta: int) -> int:
        with store.session.transaction():
            if (stored := store.get(key)) is not None and len(stored) != 8:
                raise StateError("the key holds a value that is not a counter")
            count = int.from_bytes(stored or b"", "little", signed=True) + delta
            if not -(1 << 63) <= count < 1 << 63:
                raise StateError("the counter would not fit in 64 bits")
            store.set(key, count.to_bytes(8, "little", signed=True))
        return count

    def cas_new(self, store: Store, key: str) -> Snapshot:
        return Snapshot(self._guest, store, key)

    def swap(self, before: Snapshot, value: bytes) -> None:
        store = before.store
        try:
            with store.session.transaction():
                now = Snapshot(self._guest, store, before.key)
                if now.value != before.value:
                    raise Err(Variant("cas-failed", now))
                store.set(before.key, value)
        except StateError as error:
            raise Err(Variant("store-error", _other(error))) from None

    def get_many(self, store: Store, keys: list[str]) -> list[tuple[str, bytes | None]]:
        entries, size = [], 0
        for key in keys:
            entries.append((key, store.get(key)))
            store.session.bounds.measure(size := size + size_of(entries[-1]))
        return entries

    def set_many(self, store: Store, entries: Iterable[tuple[str, bytes]]) -> None:
        with store.session.transaction():
            for key, value in entries:
                store.set(key, value)

    def delete_many(self, store: Store, keys: list[str]) -> None:
        with store.session.transaction():
            for key in keys:
                store.delete(key)

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


@dataclass(frozen=True)
class StreamingKeyValue:
    key_value: KeyValue

    def store_open(self, label: str) -> StreamingStore:
        return StreamingStore(self.key_value.open(label).session, label)


class NumberedKeyValue:
    """The unversioned interface, where a store is a number."""

    def __init__(self, guest: Guest, key_value: KeyValue) -> None:
        self._guest = guest
        self._key_value = key_value
        self._stores: dict[int, Store] = {}
        self._numbers = itertools.count()

    @property
    def is_held(self) -> bool:
        return bool(self._stores)

    def open(self, label: str) -> int:
        if len(self._stores) >= self._guest.limits.max_handles:
            raise Err("store-table-full")
        self._stores[number := next(self._numbers)] = self._key_value.open(label)
        return number

    def get(self, number: int, key: str) -> bytes:
        if (value := self._store(number).get(key)) is None:
            raise Err("no-such-key")
        return value

    def set(self, number: int, key: str, value: bytes) -> None:
        self._store(number).set(key, value)

    def delete(self, number: int, key: str) -> None:
        self._store(number).delete(key)

    def exists(self, number: int, key: str) -> bool:
        return self._store(number).exists(key)

    def get_keys(self, number: int) -> list[str]:
        return self._store(number).get_keys()

    def close(self, number: int = -1) -> None:
        """The guest's end calls this too, with nothing to close."""
        self._stores.pop(number, None)

    def _store(self, number: int) -> Store:
        if number not in self._stores:
            raise Err("invalid-store")
        return self._stores[number]


def _other(error: StateError) -> Variant:
    return Variant("other", str(error))


_WASI = "wasi:keyvalue/{}@0.2.0-draft2"
INTERFACES = (
    Interface(_WASI.format("store"), KeyValue, {"bucket": Store}, {StateError: _other}),
    Interface(_WASI.format("atomics"), KeyValue, {"cas": Snapshot}, {StateError: _other}),
    Interface(_WASI.format("batch"), KeyValue, errors={StateError: _other}),
    Interface("fermyon:spin/key-value@2.0.0", KeyValue, {"store": Store}, {StateError: _other}),
    Interface(
        "spin:key-value/key-value@3.0.0",
        StreamingKeyValue,
        {"store": StreamingStore},
        {StateError: _other},
    ),
    Interface(
        "fermyon:spin/key-value",
        NumberedKeyValue,
        errors={StateError: lambda error: Variant("io", str(error))},
    ),
)
