"""The parts of an app that run on ordinary Python, with the fakes."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm_sdk import http, key_value, sqlite, variables
from wasmllm_sdk.testing import FakeFetch, FakeKeyValue, FakeSqlite, FakeVariables


def events_in(stream):
    """The data of each event, as the HTML standard has a browser read it."""
    events, data = [], []
    for line in re.split(r"\r\n|\r|\n", stream)[:-1]:
        field, _, value = line.partition(":")
        if not line and data:
            events.append("\n".join(data))
            data = []
        elif line:
            assert field == "data"
            data.append(value.removeprefix(" "))
    return events


@given(st.lists(st.text("\r\n :é") | st.just("\n\nevent: forged\ndata: x")))
def test_no_text_can_leave_its_event(texts):
    plain = events_in(http.EventResponse(texts).text())
    assert plain == [re.sub(r"\r\n?", "\n", text) for text in texts]
    wrapped = events_in(http.EventResponse([text] for text in texts).text())
    assert [json.loads(data)[0] for data in wrapped] == texts


def test_closing_a_response_closes_what_makes_its_events():
    closed = []

    def events():
        try:
            yield from range(9)
        finally:
            closed.append(True)

    response = http.EventResponse(source := events())
    assert next(response.chunks()) == b"data: 0\n\n"
    response.close()
    assert (closed, list(source)) == ([True], [])


@pytest.mark.parametrize(
    "make",
    [
        lambda: http.Response(headers={"location": "/\r\nset-cookie: a"}),
        lambda: http.Response(headers={"a b": "c"}),
        lambda: http.Response(status=100),
        lambda: http.Response({"a": 1}),
        lambda: http.Event("", name="a\ndata: b"),
        lambda: http.JsonResponse(float("nan")),
    ],
)
def test_what_cannot_be_sent_is_refused_where_it_is_made(make):
    with pytest.raises((ValueError, TypeError)):
        make()


def test_a_request():
    request = http.Request("POST", "//a/b%2Fc?x=1?", body=[b"\xef\xbb\xbf[", "1]"])
    assert (request.path, request.query, request.json()) == ("//a/b/c", {"x": "1?"}, [1])
    for body in ("{", "[" * 100_000):
        with pytest.raises(http.HttpError, match="not JSON"):
            http.Request("POST", "/", body=body).json()


def test_fake_key_value():
    with FakeKeyValue() as fake, key_value.open() as store:
        store.set_json("a", [0])
        store.update({"a": "[1]"})
        assert (store.increment("n", 2), store.increment("n", -3)) == (2, -1)
        assert (store.keys(), store.get_json("a"), "b" in store) == (["a", "n"], [1], False)
        store.delete("n")
    assert fake.stores == {"default": {"a": b"[1]"}}
    with pytest.raises(key_value.KeyValueError, match="closed"):
        store.get("a")


def test_fake_sqlite():
    def insert_twice(value):
        with database.transaction():
            for _ in range(2):
                database.execute("INSERT INTO t VALUES (?)", [value])

    with FakeSqlite(), sqlite.open() as database:
        database.execute("CREATE TABLE t (a UNIQUE)")
        insert_twice(None)
        with pytest.raises(sqlite.SqliteError, match="UNIQUE"):
            insert_twice(b"x")
        assert database.execute("SELECT a FROM t") == [{"a": None}] * 2


@pytest.mark.parametrize("name", [":memory:", "own.db"])
def test_only_closing_rolls_back_a_database_that_the_test_supplied(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect(name)) as own, FakeSqlite() as fake:
        fake.databases["default"] = own
        own.execute("CREATE TABLE t (a)")
        own.execute("INSERT INTO t VALUES (1)")
        sqlite.open().execute("INSERT INTO t VALUES (2)")
        assert sqlite.open().execute("SELECT a FROM t") == [{"a": 1}, {"a": 2}]
        sqlite.open().close()
        assert own.execute("SELECT a FROM t").fetchall() == []


def test_the_app_gets_the_tests_functions_and_hooks():
    with FakeSqlite() as fake:
        traced = []
        fake.databases["default"].create_function("twice", 1, lambda number: 2 * number)
        fake.databases["default"].set_trace_callback(traced.append)
        assert sqlite.open().execute("SELECT twice(1) a") == [{"a": 2}]
        for number in (2, 3):
            with sqlite.open() as database:
                assert database.execute("SELECT twice(?) a", [number]) == [{"a": 2 * number}]
        assert traced == [f"SELECT twice({number}) a" for number in (1, 2, 3)]


def test_a_dropped_connection_undoes_only_the_apps_transaction():
    with FakeSqlite() as fake:
        own = fake.databases["default"]
        own.executescript("CREATE TABLE t (a); BEGIN; INSERT INTO t VALUES (1)")
        assert sqlite.open().execute("SELECT a FROM t") == [{"a": 1}]
        own.execute("COMMIT")
        database = sqlite.open()
        database.execute("BEGIN")
        database.execute("DELETE FROM t")
        del database
        assert own.execute("SELECT a FROM t").fetchall() == [(1,)]


def test_the_test_may_attach_a_database_and_a_connection_may_outlive_the_fake():
    with FakeSqlite() as fake:
        first, second = sqlite.open(), sqlite.open()
        fake.databases["default"].execute("ATTACH ':memory:' AS more")
        assert first.execute("SELECT * FROM more.sqlite_schema") == []
    first.close()
    second.close()


def test_fake_variables_and_fetch():
    with (
        FakeVariables({"url": "https://a.test"}),
        FakeFetch(lambda r: http.Response(r.body)) as fake,
    ):
        assert http.fetch(variables.get("url"), json={"a": 1}).json() == {"a": 1}
        with pytest.raises(variables.VariableError):
            variables.get("other")
    assert [(request.method, request.url) for request in fake.requests] == [
        ("POST", "https://a.test")
    ]


def test_without_a_fake_the_error_names_it():
    with pytest.raises(RuntimeError, match="FakeSqlite"):
        sqlite.open()
    with pytest.raises(RuntimeError, match="FakeFetch"):
        http.fetch("/")
