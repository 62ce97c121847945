"""Key-value stores, which outlive a request. A write is on disk when its call returns."""

import json
from collections.abc import Mapping
from typing import Any, Self

from wasmllm_sdk import _host
from wasmllm_sdk._bindings.imports import keyvalue_atomics, keyvalue_batch, keyvalue_store

__all__ = ["KeyValueError", "Store", "open"]


class KeyValueError(Exception):
    """A store was not granted, or could not be read or written."""


def _exception(error: keyvalue_store.Error) -> KeyValueError:
    if isinstance(error, keyvalue_store.Error_Other):
        return KeyValueError(error.value)
    return KeyValueError(
        "the store was not granted; add it to the component's `key_value_stores` in spin.toml"
    )


_calls_host = _host.translating(_exception, "FakeKeyValue")


class Store:
    def __init__(self, bucket: keyvalue_store.Bucket) -> None:
        self._open: keyvalue_store.Bucket | None = bucket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @_calls_host
    def __contains__(self, key: str) -> bool:
        return self._bucket.exists(_host.text(key, "a key"))

    @_calls_host
    def get(self, key: str) -> bytes | None:
        return self._bucket.get(_host.text(key, "a key"))

    @_calls_host
    def set(self, key: str, value: bytes | str) -> None:
        """A string is stored as UTF-8."""
        self._bucket.set(_host.text(key, "a key"), _host.data(value, "a value"))

    @_calls_host
    def update(self, entries: Mapping[str, bytes | str]) -> None:
        """Set all of these or none, in one write to the disk."""
        pairs = [(_host.text(key, "a key"), _host.data(entries[key], "a value")) for key in entries]
        keyvalue_batch.set_many(self._bucket, pairs)

    def get_json(self, key: str, default: Any = None) -> Any:
        stored = self.get(key)
        return default if stored is None else json.loads(stored)

    def set_json(self, key: str, value: Any) -> None:
        self.set(key, json.dumps(value))

    @_calls_host
    def increment(self, key: str, by: int = 1) -> int:
        """Add to a counter that starts from 0, in one step that no other request can split."""
        return keyvalue_atomics.increment(
            self._bucket, _host.text(key, "a key"), _host.signed(by, "the increment")
        )

    @_calls_host
    def delete(self, key: str) -> None:
        """A key that does not exist is no error."""
        self._bucket.delete(_host.text(key, "a key"))

    @_calls_host
    def keys(self) -> list[str]:
        page = self._bucket.list_keys(None)
        keys = list(page.keys)
        while page.cursor is not None:
            page = self._bucket.list_keys(page.cursor)
            keys += page.keys
        return keys

    def close(self) -> None:
        if self._open is not None:
            with self._open:
                self._open = None

    @property
    def _bucket(self) -> keyvalue_store.Bucket:
        if self._open is None:
            raise KeyValueError("the store has been closed; open it again")
        return self._open


@_calls_host
def open(label: str = "default") -> Store:
    """Open one of the component's `key_value_stores`."""
    return Store(keyvalue_store.open(_host.text(label, "a label")))
