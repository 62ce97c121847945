"""sqlite-vec's tables and a collection's, as they were first stored, under today's versions.

Releases run on today's dependencies, so they cannot write an older sqlite-vec's tables. The file in
stored/ has them row by row. Never write it again: a new format or layout gets a file beside it.
"""

import sqlite3
from array import array
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.sql import App
from wasmllm.sandbox import Variant
from wasmllm_sdk import llm
from wasmllm_sdk.collection import Collection, Entry

STORED = Path(__file__).parent / "stored/sqlite-vec-0.1.9-layout-1.sql"


def embed(model, texts):
    numbers = array("f", [text.count(letter) for text in texts for letter in "aeio"])
    return llm.Embeddings(numbers.tobytes(), 4, None, [])


@pytest.fixture
def sql(tmp_path):
    with closing(sqlite3.connect(tmp_path / "rows.db")) as plain:
        plain.executescript(STORED.read_text("utf-8"))
    with ExitStack() as stack:
        yield App(tmp_path, stack).connect()


def test_a_table_of_every_kind_of_column_is_read_and_written(sql):
    nearest = "SELECT id, year, title, note FROM things WHERE {} MATCH {} AND k = 2 AND shelf = 1"
    first, second = ("a", 2020, "a title too long to be inline", "x"), ("b", 2021, "short", None)
    assert sql(nearest.format("floats", "'[1, 0]'")) == [first, second]
    assert sql(nearest.format("bytes", "vec_int8('[0, 9]')")) == [second, first]
    assert sql(nearest.format("bits", "vec_bit(x'0f')") + " AND year > 2020") == [second]
    sql("DELETE FROM things WHERE id = 'b'")
    vectors = "'[1, 1]', vec_int8('[1, 1]'), vec_bit(x'01')"
    sql(f"INSERT INTO things VALUES ('d', {vectors}, 1, 1, '', 'y')")
    assert sql(nearest.format("floats", "'[1, 1]'")) == [("d", 1, "", "y"), first]


def test_a_collection_is_searched_and_changed(sql, monkeypatch):
    def execute(statement, parameters=()):
        result = sql.connection.execute(statement, [Variant("any", x) for x in parameters])
        rows = ([value.value for value in row["values"]] for row in result["rows"])
        return [dict(zip(result["columns"], row, strict=True)) for row in rows]

    def found(query, **options):
        return [match.id for match in notes.search(query, **options)]

    monkeypatch.setattr(llm, "generate_embeddings", embed)
    notes = Collection(SimpleNamespace(execute=execute), "notes", model="vowels")
    assert notes.get("b") == Entry("b", "Green bees", {"tags": ["x", "y"], "year": 2021})
    assert found("aaa", mode="vector") == ["a", "b"]
    assert found("bee", mode="keyword") == found("aaa", where={"tags": "y"}) == ["b"]
    notes.replace([Entry("b", "Green bees", {"year": 1}), Entry("c", "moon")])
    assert (found("moon"), found("moon", where={"year": {"$lt": 2}})) == (["c", "b"], ["b"])
