"""`UPDATE` and `DELETE` with a `LIMIT`, beside a SQLite that was built with them."""

import random
import sqlite3
from contextlib import closing

import apsw
import pytest

from wasmllm.sql.connection import StateError
from wasmllm.sql.limited import run_script

TABLES = {
    "plain": "(id, a, b)",
    "keyed": "(id INTEGER PRIMARY KEY, a, b)",
    "[no rowid]": '(id, a, b, "p""art" DEFAULT 1, PRIMARY KEY ("p""art", id)) WITHOUT ROWID',
    '"limit"': "(id, a, b, rowid DEFAULT 1, OID DEFAULT 1)",
    "temp.both": "(id, a, b)",
    "both": "(id, a, b)",
    "é": "(id, a, b)",
}
SCHEMA = [f"CREATE TABLE {name} {columns}" for name, columns in TABLES.items()]
SCHEMA += ["CREATE INDEX by_a ON plain (a)", "CREATE TABLE other (k, v)"]
SCHEMA += ["INSERT INTO other VALUES (0, 'x'), (1, 'y'), (1, 'y'), (2, 'z')"]
NAMES = [*TABLES, "main.both", "main . PLAIN", "'keyed'", "`é`"]
ROWS = ", ".join(f"({n}, {n * 7 % 4}, 'b{n % 3}')" for n in range(12))


def statement(draw):
    def maybe(*choices):
        return draw.choice(["", *choices])

    def value():
        return draw.choice(["1", "2", "?", "?", "?2", ":n", "@m", "$o", "(SELECT 3 LIMIT 1)"])

    name, alias = draw.choice(NAMES), maybe("AS t")
    target = [name, alias, maybe("NOT INDEXED", "INDEXED BY by_a" * (name == "plain"))]
    if draw.random() < 0.5:
        parts = ["delete", "FROM", *target]
        condition = maybe(f"a < {value()}", "a IS DISTINCT FROM 1 OR b = 'where; limit'", "nope")
    else:
        parts = ["UPDATE", maybe("OR IGNORE"), *target, "set"]
        if draw.random() < 0.3:
            parts += [f"b = v || {value()}", "FROM", "other"]
            condition = "k = a OR 0"
        else:
            parts += [f"b = {value()}, a = a IS NOT DISTINCT FROM 2"]
            condition = maybe(f"a >= {value()}", "id IN (SELECT k FROM other ORDER BY k LIMIT 3)")
    parts = [maybe("WITH w(n) AS (SELECT ? ORDER BY 1 LIMIT 1)"), *parts]
    parts += ["WHERE", condition] * bool(condition)
    parts += [maybe(f"RETURNING id, a + {value()} AS sum, b || ')'")]
    parts += [draw.choice(["ORDER BY id DESC", f"order by a * {value()}, id"])]
    parts += ["LIMIT", draw.choice([value(), "-1", f"3 OFFSET {value()}", f"{value()}, 4"])]
    if draw.random() < 0.15:
        parts[draw.randrange(-3, 0)] = draw.choice([")", "(", "WHERE 1", "LIMIT 1", "'", "; END"])
    gaps = [" ", " ", "\r\n", " /* limit ? ' */ ", " -- order by ?;\n"]
    return "".join(part + draw.choice(gaps) for part in parts) + maybe(";", "; -- done", "/*")


def run_on(reference, text):
    """With as many parameters as it takes."""
    for count in range(12):
        try:
            cursor = reference.execute(text, parameters := [n % 3 + 1 for n in range(count)])
        except sqlite3.Error as error:
            if "number of bindings" not in str(error):
                return parameters, None
        else:
            return parameters, cursor
    raise AssertionError(text)


@pytest.mark.filterwarnings("ignore:binding")
def test_random_statements_change_and_return_the_same_rows(open_app):
    sql, draw, accepted = open_app().connect(), random.Random(0), 0
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as reference:
        if ("ENABLE_UPDATE_DELETE_LIMIT",) not in reference.execute("PRAGMA compile_options"):
            pytest.skip("this Python's SQLite was built without them too")

        def both(text):
            assert sql(text) == reference.execute(text).fetchall(), (text, last)

        last = None
        for text in SCHEMA:
            both(text)
        tables = [name.replace("both", "main.both") if name == "both" else name for name in TABLES]
        for name in tables:
            both(f"INSERT INTO {name} (id, a, b) VALUES {ROWS}")
        everything = " UNION ALL ".join(f"SELECT id, a, b FROM {name}" for name in tables)
        for _ in range(600):
            both("BEGIN")
            parameters, cursor = run_on(reference, last := statement(draw))
            if cursor is None:
                with pytest.raises(StateError):
                    sql(last, *parameters)
            else:
                accepted += 1
                assert sorted(sql(last, *parameters)) == sorted(cursor.fetchall()), last
                both("SELECT changes()")
            both(f"SELECT * FROM ({everything}) ORDER BY id, a, b")
            both("ROLLBACK")
    assert accepted > 300, "most are meant to be valid"


def test_what_cannot_be_limited_is_explained(open_app):
    sql = open_app().connect()
    sql("CREATE VIEW v AS SELECT 1 AS a")
    for text, message in {
        "DELETE FROM v LIMIT 1": "v has no rowid",
        "DELETE FROM missing LIMIT 1": "no such table: missing",
        "DELETE FROM v ORDER BY a": "ORDER BY without LIMIT",
        "DELETE FROM LIMIT 1": "syntax error",
        "UPDATE OR LIMIT 1": "syntax error",
        "UPDATE v AS LIMIT 1": "syntax error",
        "DELETE LIMIT 1": "syntax error",
        "SELECT 1 LIMIT 1 LIMIT 2": "syntax error",
    }.items():
        with pytest.raises(StateError, match=message):
            sql(text)


def test_an_operators_script_runs_each_statement_once():
    script = """-- é
        CREATE VIRTUAL TABLE t USING fts5(a);; INSERT INTO t VALUES ('é1'), ('é2'), ('é3'), ('é4');
        DELETE FROM t ORDER BY a DESC LIMIT 1; SELECT * FROM t; /* ; */ ;
        UPDATE t SET a = a || '!' ORDER BY a LIMIT 2; INSERT INTO t VALUES ('last')"""
    with closing(apsw.Connection(":memory:")) as connection:
        run_script(connection, script)
        assert connection.execute("SELECT a FROM t").get == ["é1!", "é2!", "é3", "last"]
        with pytest.raises(apsw.SQLError, match="syntax error"):
            run_script(connection, "DELETE FROM t ORDER BY LIMIT 1")
