"""SQL means what it does in Python's own sqlite3, on which the first release ran it."""

import os
import random
import sqlite3
from contextlib import closing

import msgspec
import psutil
import pytest

from tests.support.server import eventually
from wasmllm.sql import messages
from wasmllm.sql.connection import StateError

SAME = [
    ("", ()),
    (" -- nothing", ()),
    ("CREATE TABLE t (a UNIQUE, b); -- a comment; SELECT 1", ()),
    ("/* é; */ INSERT INTO t VALUES (?, 'é;'); /* unclosed", (1,)),
    ("INSERT INTO t VALUES (?2, ?1) RETURNING *;\r\n", ("x", 2)),
    ("INSERT INTO t VALUES (1, 'again')", ()),
    ("DELETE FROM t; SELECT 1", ()),
    ("DELETE FROM t; /* a */ -- b\n x", ()),
    ("DELETE FROM t WHERE a = ?; -- one too many", (1, 2)),
    ("DELETE FROM t WHERE a = ?", (1, 2)),
    ("DELETE FROM t WHERE a = :a OR b = :b", (1,)),
    ("DELETE FROM t WHERE a = ?", ()),
    ("CREATE TRIGGER g AFTER INSERT ON t BEGIN SELECT 1; SELECT RAISE(ABORT, 'no'); END;", ()),
    ("INSERT INTO t VALUES (3, 3)", ()),
    ("SELECT a AS é, b, a FROM t WHERE 0", ()),
    ('SELECT *, "a string" FROM t ORDER BY a', ()),
    ("SELECT 0.1 || '', CAST(1e100 AS TEXT), 1.0 / 3, json_array(2.5)", ()),
    ("SELECT ?, ?, ?, ?", (float("inf"), float("nan"), "", b"")),
    ("SELECT CAST(x'61ff62' AS TEXT), sqrt(4), '{\"a\": 1}' ->> 'a'", ()),
    ("CREATE VIRTUAL TABLE box USING rtree(id, low, high)", ()),
    ("CREATE VIRTUAL TABLE words USING fts4(text)", ()),
    ("INSERT INTO words VALUES ('red fox')", ()),
    ("SELECT text FROM words WHERE words MATCH 'fox'", ()),
    ("ALTER TABLE t ADD COLUMN c DEFAULT 7", ()),
    ("ATTACH '' AS scratch", ()),
    ("CREATE TABLE scratch.copy AS SELECT * FROM t", ()),
    ("VACUUM", ()),
    ("ANALYZE", ()),
    ("SELECT * FROM scratch.copy", ()),
    ("SELECT json_object('all', (SELECT json_group_array(json_array(a)) FROM t))", ()),
    ("PRAGMA table_info(t)", ()),
    ("PRAGMA integrity_check", ()),
]


def test_statements_give_what_another_binding_gives(open_app):
    sql = open_app().connect()
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as reference:
        reference.text_factory = lambda data: data.decode(errors="replace")
        for statement, parameters in SAME:
            try:
                cursor = reference.execute(statement, parameters)
            except sqlite3.Error:
                with pytest.raises(StateError):
                    sql(statement, *parameters)
                continue
            assert sql(statement, *parameters) == cursor.fetchall(), statement
            if statement.startswith("SELECT") and not parameters:
                columns = sql.connection.execute(statement, [])["columns"]
                assert columns == [column[0] for column in cursor.description]


def test_columns_follow_a_table_that_another_connection_has_changed(open_app):
    app = open_app()
    one, other = app.connect(), app.connect()
    one("CREATE TABLE t AS SELECT 1 AS a")
    assert one("SELECT * FROM t") == [(1,)]
    other("ALTER TABLE t ADD COLUMN b")
    assert one.connection.execute("SELECT * FROM t", [])["columns"] == ["a", "b"]


def test_a_connection_that_was_opened_ahead_is_new_and_up_to_date(open_app):
    app = open_app()
    sql, other = app.connect(), app.connect()
    sql("CREATE TABLE t (a)"), sql("INSERT INTO t VALUES (1)"), sql("PRAGMA foreign_keys = OFF")
    process = sql.process()
    sql.connection.close()
    eventually(lambda: process.status() == psutil.STATUS_SLEEPING and process.open_files())
    other("ALTER TABLE t ADD COLUMN b")
    sql = app.connect(sql.guest)
    assert sql("INSERT INTO t VALUES (2, 3) RETURNING total_changes()") == [(0,)]
    assert sql("PRAGMA foreign_keys") == [(1,)]


def test_soundex_is_sqlites(open_app):
    sql, chance = open_app().connect(), random.Random(0)
    assert sql("SELECT soundex('Robert'), soundex(' 12'), soundex(NULL)") == [
        ("R163", "?000", "?000")
    ]
    with closing(sqlite3.connect(":memory:")) as reference:
        if ("SOUNDEX",) not in reference.execute("PRAGMA compile_options").fetchall():
            pytest.skip("this Python's SQLite has no soundex to compare with")
        for _ in range(300):
            word = "".join(chance.choices("abcdhklmrstwyBPT -1éßж", k=chance.randrange(9)))
            query = "SELECT soundex(?)"
            assert sql(query, word) == reference.execute(query, [word]).fetchall(), word


@pytest.mark.parametrize("name", ["a b?c=%41#é", os.fsdecode(b"\xff")])
def test_any_folder_will_do(open_app, name):
    app = open_app(name)
    app.connect()("CREATE TABLE t AS SELECT 1")
    app.store().set("key", b"value")
    app.stack.close()
    assert sorted(file.name for file in app.file.parent.iterdir()) == ["entries.db", "rows.db"]
    assert open_app(name).connect()("SELECT * FROM t") == [(1,)]


def test_a_real_becomes_the_text_that_it_did_in_the_first_release(open_app):
    sql, draw = open_app().connect(), random.Random(0)
    sql("CREATE TABLE t (a TEXT)")
    assert sql("INSERT INTO t VALUES (0.1 + 0.2), (1e15) RETURNING a") == [("0.3",), ("1.0e+15",)]
    if sqlite3.sqlite_version_info >= (3, 52):
        pytest.skip("this Python's SQLite writes 17 digits")
    query = "SELECT CAST(?1 AS TEXT), ?1 || '', group_concat(?1), format('%s', ?1)"
    with closing(sqlite3.connect(":memory:")) as reference:
        for _ in range(300):
            real = round(draw.uniform(-9, 9), draw.randrange(18)) * 10.0 ** draw.randint(-20, 20)
            assert sql(query, real) == reference.execute(query, [real]).fetchall(), real


def test_what_is_deleted_is_wiped_from_the_file(open_app):
    app = open_app()
    sql, store = app.connect(), app.store()
    sql("CREATE TABLE t AS VALUES ('a secret'), ('kept')")
    store.set("key", b"a secret"), store.set("kept", b"")
    sql("DELETE FROM t WHERE rowid = 1"), store.delete("key")
    app.stack.close()
    for file in (app.file, app.store_file):
        assert b"kept" in file.read_bytes()
        assert b"a secret" not in file.read_bytes()


def test_values_beyond_the_last_name_are_passed_over_as_in_the_first_release(open_app):
    sql = open_app().connect()
    assert sql("SELECT $1, :b, $1, '@c'", 1, 2, 3) == [(1, 2, 1, "@c")]
    assert sql("SELECT 1", 2) == [(1,)]
    sql("CREATE TABLE t AS VALUES (1), (1)")
    assert sql("DELETE FROM t RETURNING :a LIMIT 1", 7, 8) == [(7,)]


def test_a_statement_takes_as_many_parameters_as_in_debians_sqlite(open_app):
    sql, draw = open_app().connect(), random.Random(0)
    kinds = [None, -(2**63), 0.1 + 0.2, "é'\0?", b"\0", "7"]
    rows = [(number, *draw.choices(kinds, k=9)) for number in range(3400)]
    sql(f"CREATE TABLE t ({', '.join('abcdefghij')})")
    marks = ",".join([f"({','.join('?' * 10)}) /* ? */"] * len(rows))
    sql(f"INSERT INTO t VALUES {marks}", *(value for row in rows for value in row))
    assert sql("SELECT * FROM t") == rows
    odd = range(-66001, 4000, 2)
    delete = f"DELETE FROM t WHERE a IN ({','.join('?' * len(odd))}) ORDER BY a LIMIT ?"
    sql(delete, *odd, 2)
    assert sql("SELECT a FROM t LIMIT 4") == [(0,), (2,), (4,), (5,)]
    query = "SELECT ?3, ?, ?249999, :last, ?1, :last"
    assert sql(query, *range(1, 250_001)) == [(3, 4, 249_999, 250_000, 1, 250_000)]
    with pytest.raises(StateError, match="at most 250,000"):
        sql("SELECT ?250001", *range(250_001))
    with pytest.raises(StateError, match="takes 40000 parameters"):
        sql("SELECT ?40000", *range(40_001))


@pytest.mark.parametrize(("count", "width"), [(4096, 1), (4097, 1), (9000, 3), (5, 2000)])
def test_a_result_of_many_values_arrives_whole_and_in_order(open_app, count, width):
    numbers = "WITH RECURSIVE n(i) AS (VALUES (0) UNION ALL SELECT i + 1 FROM n LIMIT ?)"
    rows = open_app().connect()(f"{numbers} SELECT {', '.join('i' * width)} FROM n", count)
    assert rows == [(number,) * width for number in range(count)]


def test_a_large_result_is_decoded_in_parts_and_a_damaged_part_is_a_crash():
    first, later = messages.in_batches([(1, 2)] * 5000)
    assert [len(first), *(len(messages.read_batch(each)) for each in later)] == [2048, 2048, 904]
    with pytest.raises(EOFError):
        messages.read_batch(msgspec.Raw(b"\x01"))


def test_a_statement_may_give_rows_without_columns(open_app):
    sql = open_app().connect()
    for statement in ("CREATE TABLE t (a)", "PRAGMA auto_vacuum = 2", "VACUUM"):
        sql(statement)
    sql("INSERT INTO t VALUES (zeroblob(20000))")
    sql("DELETE FROM t")
    assert set(sql("PRAGMA incremental_vacuum")) == {()}
