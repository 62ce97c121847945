"""Entries are embedded into a temporary table, with no lock held, and then stored all at once."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from wasmllm_sdk import _host, llm
from wasmllm_sdk.collection._filters import Condition
from wasmllm_sdk.collection._tables import PROBE, Maker, Tables
from wasmllm_sdk.collection._types import Entry
from wasmllm_sdk.sqlite import SqliteError, Value

_BATCH = 64


def write(
    tables: Tables, model: str, entries: Iterable[Entry], replaced: Condition | None, whole: bool
) -> None:
    """Other entries are deleted where `replaced` holds. `whole` says that it always does."""
    # A name of its own, since the code that yields the entries may write to a collection too.
    staged = f"temp.staged_{os.urandom(8).hex()}"
    tables.execute(f"CREATE TABLE {staged} (id TEXT UNIQUE, metadata, text TEXT, vector)")
    try:
        _Write(tables, model, staged).run(entries, replaced, whole)
    finally:
        with suppress(SqliteError):  # It ends with the connection in any case.
            tables.execute(f"DROP TABLE {staged}")


class _Write:
    def __init__(self, tables: Tables, model: str, staged: str) -> None:
        self._tables, self._model, self._staged = tables, model, staged
        self._entries = f"{tables.prefix}_entries"
        self._maker = Maker(model, llm.generate_embeddings(model, [PROBE]).packed)

    def run(self, entries: Iterable[Entry], replaced: Condition | None, whole: bool) -> None:
        tables = self._tables
        can_keep = self._can_keep(whole)
        remaining = iter(entries)
        while batch := [_row(entry) for entry in itertools.islice(remaining, _BATCH)]:
            rows = ", ".join(["(?, ?, ?, NULL)"] * len(batch))
            values = [value for row in batch for value in row]
            tables.execute(f"INSERT OR REPLACE INTO {self._staged} VALUES {rows}", values)
        self._embed(can_keep)
        with tables.locked():
            if not self._can_keep(whole):
                if tables.maker():
                    tables.drop()
                tables.create(self._maker)
            self._embed(can_keep=True)  # Only what another writer has changed in the meantime.
            self._store(replaced)

    def _can_keep(self, whole: bool) -> bool:
        """Whether there are stored vectors that go with new ones."""
        if (stored := self._tables.maker()) is None:
            return False
        if not whole:
            self._tables.require(stored, self._maker)
        return stored.is_same(self._maker)

    def _embed(self, can_keep: bool) -> None:
        execute, last = self._tables.execute, 0
        kept = f"SELECT 1 FROM {self._entries} WHERE id = new.id AND text = new.text"
        lacking = f"""SELECT rowid, text FROM {self._staged} AS new
            WHERE rowid > ? AND vector IS NULL {f"AND NOT EXISTS ({kept})" if can_keep else ""}
            ORDER BY rowid LIMIT {_BATCH}"""
        while rows := execute(lacking, [last]):
            result = llm.generate_embeddings(self._model, [row["text"] for row in rows])
            size = len(self._maker.probe)
            execute(
                f"""UPDATE {self._staged} AS new SET vector = substr(?1, 1 + ?2 * batch.key, ?2)
                FROM json_each(?3) AS batch WHERE new.rowid = batch.value""",
                [result.packed, size, json.dumps([row["rowid"] for row in rows])],
            )
            last = rows[-1]["rowid"]

    def _store(self, replaced: Condition | None) -> None:
        execute, entries, staged = self._tables.execute, self._entries, self._staged
        if replaced:
            gone = f"{replaced.sql} AND id NOT IN (SELECT id FROM {staged})"
            execute(f"DELETE FROM {entries} WHERE {gone}", replaced.parameters)
        embedded = f"FROM {staged} AS new WHERE new.vector IS NOT NULL"
        execute(f"DELETE FROM {entries} WHERE id IN (SELECT id {embedded})")
        execute(
            f"""UPDATE {entries} AS old
            SET metadata = (SELECT metadata FROM {staged} WHERE id = old.id)
            WHERE number IN (
                SELECT number FROM {staged} AS new CROSS JOIN {entries} AS kept USING (id)
                WHERE kept.metadata != new.metadata
            )"""
        )
        execute(f"INSERT INTO {entries} (id, metadata, text) SELECT id, metadata, text {embedded}")
        execute(
            f"""INSERT INTO {self._tables.prefix}_vectors (rowid, vector)
            SELECT (SELECT number FROM {entries} WHERE id = new.id), vector {embedded}"""
        )


def _row(entry: Entry) -> tuple[Value, ...]:
    if not isinstance(entry, Entry):
        raise TypeError(f"a collection takes `Entry(id, text)`, not {type(entry).__name__}")
    if not isinstance(entry.metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not {type(entry.metadata).__name__}")
    metadata = json.dumps(
        dict(entry.metadata), ensure_ascii=False, allow_nan=False, separators=(",", ":")
    )
    return _host.text(entry.id, "an id"), metadata, _host.text(entry.text, "an entry's text")
