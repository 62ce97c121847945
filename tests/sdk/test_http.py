"""The parts of an app that run on ordinary Python, with the fakes."""

import json
import re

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
