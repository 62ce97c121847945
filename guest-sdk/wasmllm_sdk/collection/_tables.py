"""How a collection is stored. Every SDK reads and writes the same: a change needs a new LAYOUT."""

import math
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from wasmllm_sdk.collection._types import CollectionError
from wasmllm_sdk.sqlite import Connection, SqliteError

LAYOUT = 1
PROBE = "Which model made these vectors?"
"""A model is known by its vector for this text, since an operator can give its name to another."""

_SAME_MODEL_COSINE = 0.9
_CATALOG = """CREATE TABLE IF NOT EXISTS wasmllm_collections (
    name TEXT PRIMARY KEY, layout INTEGER NOT NULL, model TEXT NOT NULL, probe BLOB NOT NULL
)"""
_ADD_FIELDS = """INSERT INTO {t}_fields SELECT DISTINCT field.key, item.atom, new.number
    FROM json_each(new.metadata) AS field,
        json_each(iif(field.type = 'array', field.value, json_array(field.atom))) AS item
    WHERE item.atom IS NOT NULL"""
_SCHEMA = (
    """CREATE TABLE {t}_entries (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, metadata TEXT NOT NULL,
        text TEXT NOT NULL
    )""",
    """CREATE TABLE {t}_fields (
        key TEXT NOT NULL, value NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (key, value, number)
    ) WITHOUT ROWID""",
    "CREATE INDEX {t}_fields_number ON {t}_fields (number)",
    """CREATE VIRTUAL TABLE {t}_words USING fts5(
        text, content={t}_entries, content_rowid=number,
        tokenize='porter unicode61 remove_diacritics 2'
    )""",
    # Storing or fetching one vector walks its whole chunk, which by default has 1,024.
    """CREATE VIRTUAL TABLE {t}_vectors USING vec0(
        vector float[{dimensions}] distance_metric=cosine, chunk_size=128
    )""",
    """CREATE TRIGGER {t}_added AFTER INSERT ON {t}_entries BEGIN
        INSERT INTO {t}_words (rowid, text) VALUES (new.number, new.text);
        {add_fields};
    END""",
    """CREATE TRIGGER {t}_changed AFTER UPDATE OF metadata ON {t}_entries BEGIN
        DELETE FROM {t}_fields WHERE number = old.number;
        {add_fields};
    END""",
    """CREATE TRIGGER {t}_removed AFTER DELETE ON {t}_entries BEGIN
        INSERT INTO {t}_words ({t}_words, rowid, text) VALUES ('delete', old.number, old.text);
        DELETE FROM {t}_fields WHERE number = old.number;
        DELETE FROM {t}_vectors WHERE rowid = old.number;
    END""",
)


@dataclass(frozen=True)
class Maker:
    """The model that made some vectors."""

    name: str
    probe: bytes

    def is_same(self, other: "Maker") -> bool:
        """Another precision or another machine gives nearly the same vector, and will do."""
        if self.name != other.name or len(self.probe) != len(other.probe):
            return False
        ours, theirs = array("f", self.probe), array("f", other.probe)
        product = sum(a * b for a, b in zip(ours, theirs, strict=True))
        return product >= _SAME_MODEL_COSINE * math.hypot(*ours) * math.hypot(*theirs)


class Tables:
    def __init__(self, database: Connection, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]{0,63}", name):
            raise ValueError(
                f"{name!r} cannot name a collection; use a small letter, and then up to 63 small "
                "letters, digits and underscores"
            )
        self.name, self.prefix = name, f"collection_{name}"
        self.execute = database.execute

    def maker(self) -> Maker | None:
        """None if the collection has never been written to."""
        if not self.execute("SELECT 1 FROM sqlite_master WHERE name = 'wasmllm_collections'"):
            return None
        for row in self.execute("SELECT * FROM wasmllm_collections WHERE name = ?", [self.name]):
            if row["layout"] != LAYOUT:
                raise CollectionError(
                    f"the collection `{self.name}` has layout {row['layout']}, and this SDK knows "
                    f"only {LAYOUT}; build the app with a newer wasmllm"
                )
            return Maker(row["model"], row["probe"])
        return None

    def require(self, stored: Maker, given: Maker) -> None:
        if not stored.is_same(given):
            cause = "which is now another model" if stored.name == given.name else None
            raise CollectionError(
                f"the vectors of the collection `{self.name}` were made by `{stored.name}`, "
                f"{cause or f'and not by `{given.name}`'}; go back to that model, or embed every "
                "text again with `replace`"
            )

    def create(self, maker: Maker) -> None:
        values = {"t": self.prefix, "dimensions": len(maker.probe) // 4}
        for statement in _SCHEMA:
            self.execute(statement.format(add_fields=_ADD_FIELDS.format(**values), **values))
        row = self.name, LAYOUT, maker.name, maker.probe
        self.execute("INSERT INTO wasmllm_collections VALUES (?, ?, ?, ?)", row)

    def drop(self) -> None:
        for part in ("entries", "fields", "words", "vectors"):
            self.execute(f"DROP TABLE {self.prefix}_{part}")
        self.execute("DELETE FROM wasmllm_collections WHERE name = ?", [self.name])

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """A transaction, or a part of the app's own if it has begun one."""
        self.execute("SAVEPOINT collection")
        try:
            yield
            self.execute("RELEASE collection")
        except BaseException:
            with suppress(SqliteError):  # Some failures have rolled it back already.
                self.execute("ROLLBACK TO collection")
                self.execute("RELEASE collection")
            raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.execute(_CATALOG)
        with self.snapshot():
            # A write waits its turn only if it comes before the transaction's first read.
            self.execute("DELETE FROM wasmllm_collections WHERE 0")
            yield
