"""Stores and databases, as real guests of a real host see them."""

import itertools
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from tests.support.apps import STATE, app_guest, write_manifest
from tests.support.http_scripts import evaluate, script, write_limits
from tests.support.server import eventually, serve

NAMED_STORES = """
key_value_store.second = { type = "spin", path = "shared.db" }
key_value_store.third = { type = "spin", path = "shared.db" }
sqlite_database.scratch = { type = "spin" }
"""
GRANTS = """
key_value_stores = ["default", "second", "third"]
sqlite_databases = ["default", "scratch"]
[[trigger.http]]
route = "/bare"
component = { source = "%s" }
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT %s FROM n"


def leave_spins_state(folder):
    folder.mkdir()
    with closing(sqlite3.connect(folder / "sqlite_key_value.db")) as stores, stores:
        columns = "store TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL"
        stores.execute(f"CREATE TABLE spin_key_value ({columns}, PRIMARY KEY (store, key))")
        stores.execute("INSERT INTO spin_key_value VALUES ('default', 'from spin', x'00ff')")
    with closing(sqlite3.connect(folder / "sqlite_db.db")) as database:
        database.executescript("CREATE TABLE old (text); INSERT INTO old VALUES ('kept')")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("state é")


@pytest.fixture(scope="module")
def server(folder):
    leave_spins_state(folder / ".spin")
    guest = app_guest()
    main = write_manifest(folder / "spin.toml", GRANTS % guest, source=guest)
    other = write_manifest(folder / "other.toml", STATE, name="other", route="/other", source=guest)
    limits = write_limits(folder, NAMED_STORES, host_memory_mib=16, database_mib=4)
    with serve(other, "-f", main, *limits) as opened:
        yield opened


def sql(call, *statements, label="default"):
    with call.sqlite.open(label) as database:
        results = []
        for statement in statements:
            try:
                results.append(database.execute(statement))
            except call.sqlite.SqliteError as error:
                results.append(str(error))
        return results


def test_spins_files_open_whole_and_only_for_their_app(server):
    def read(call):
        tables = call.sqlite.open().execute("SELECT name FROM sqlite_master WHERE name = 'old'")
        return call.key_value.open().get("from spin"), len(tables)

    assert evaluate(server, read) == (b"\0\xff", 1)
    assert evaluate(server, read, path="/other") == (None, 0)


def test_only_granted_labels_open_in_any_version(server):
    def opening(call, label):
        raw = [call.keyvalue_store.open, call.key_value_2.Store.open, call.key_value_1.open]
        raw += [call.sqlite_2.Connection.open, call.sqlite_1.open]
        return [call.failure(each, label) for each in (call.key_value.open, call.sqlite.open, *raw)]

    assert evaluate(server, opening, "default") == [None] * 7
    for path, label in (("/bare", "default"), ("/other", "second"), ("/", "../default")):
        store, database, *raw = evaluate(server, opening, label, path=path)
        assert "`key_value_stores`" in store
        assert "`sqlite_databases`" in database
        assert raw == ["AccessDenied"] * 5
    assert server.logged("other/main was denied 'second'; add it to its `key_value_stores`")


def test_every_version_of_key_value_sees_the_same_store(server):
    def use(call):
        ours, two = call.key_value.open("second"), call.key_value_2.Store.open("second")
        one, number = call.key_value_1, call.key_value_1.open("second")
        ours.set_json("é\0'", {"a": 1})
        two.set("empty", b"")
        one.set(number, "gone", b"x")
        seen = [two.get("é\0'"), one.get(number, "empty"), ours.get("gone"), "gone" in ours]
        one.delete(number, "gone"), two.delete("gone"), ours.delete("gone")
        seen += [two.exists("gone"), one.exists(number, "empty"), ours.get_json("gone", 7)]
        seen += [sorted(two.get_keys()) == sorted(one.get_keys(number)) == ours.keys()]
        seen += [call.key_value.open("third").get("empty"), call.failure(one.get, number, "gone")]
        one.close(number)
        return [*seen, call.failure(one.get, number, "empty")]

    found = [b'{"a": 1}', b"", b"x", True, False, True, 7, True, None, "NoSuchKey", "InvalidStore"]
    assert evaluate(server, use) == found


def test_batches_pages_and_swaps(server):
    def use(call):
        bucket, atomics = call.keyvalue_store.open("third"), call.keyvalue_atomics
        keys = [f"key {index:04}" for index in range(2500)]
        call.key_value.open("third").update(dict.fromkeys(keys, "v"))
        seen = [call.key_value.open("third").keys() == keys, len(bucket.list_keys(None).keys)]
        call.keyvalue_batch.delete_many(bucket, keys[1:])
        seen.append(call.keyvalue_batch.get_many(bucket, keys[:2]))
        first, second = atomics.Cas.new(bucket, "cas"), atomics.Cas.new(bucket, "cas")
        atomics.swap(first, b"first")
        try:
            atomics.swap(second, b"second")
        except call.Err as error:
            seen.append(error.value.value.current())
            atomics.swap(error.value.value, b"again")
        return [*seen, bucket.get("cas"), call.failure(atomics.increment, bucket, "cas", 1)]

    many = [("key 0000", b"v"), ("key 0001", None)]
    assert evaluate(server, use) == [True, 1000, many, b"first", b"again", "Other"]


def test_concurrent_writers_lose_nothing(server):
    def count(call):
        with call.sqlite.open() as database, database.transaction():
            [row] = database.execute("SELECT n FROM counter")
            database.execute("UPDATE counter SET n = ?", [row["n"] + 1])
        return call.key_value.open().increment("counter"), row["n"] + 1

    evaluate(server, sql, "CREATE TABLE counter AS SELECT 0 AS n")
    with ThreadPoolExecutor(16) as threads:
        counts = list(threads.map(lambda _: evaluate(server, count), range(48)))
    assert [sorted(column) for column in zip(*counts, strict=True)] == [list(range(1, 49))] * 2


def test_every_version_of_sqlite_carries_every_type(server):
    def use(call, values):
        ours = call.sqlite.open("scratch")
        ours.execute("CREATE TABLE cells (value)")
        for value in values:
            ours.execute("INSERT INTO cells VALUES ($1)", [value])
        seen = [ours.last_insert_rowid, ours.changes]
        query, one, two = "SELECT value FROM cells WHERE rowid > ?", call.sqlite_1, call.sqlite_2
        seen.append([row["value"] for row in ours.execute(query, [0])])
        for result in (
            two.Connection.open("scratch").execute(query, [two.Value_Integer(0)]),
            one.execute(number := one.open("scratch"), query, [one.Value_Integer(0)]),
        ):
            seen.append([getattr(row.values[0], "value", None) for row in result.rows])
        one.close(number)
        return [*seen, call.failure(one.execute, number, query, [])]

    values = [-(2**63), 2**63 - 1, 0.1, "é\0'; --", b"\0\xff", b"", None]
    assert evaluate(server, use, values) == [7, 1, values, values, values, "InvalidConnection"]


def test_mistakes_are_errors_that_the_guest_can_handle(server):
    def use(call):
        database = call.sqlite.open()
        calls = [("SELEC 1",), ("SELECT ?",), ("SELECT :a, :b", [1]), ("SELECT 1; SELECT 2",)]
        calls += [
            ("SELECT '\0'",),
            ("SELECT ?", [2**63]),
            ("SELECT ?", [[]]),
            ("SELECT ?", ["\ud800"]),
        ]
        return [call.failure(database.execute, *each).split(":")[0] for each in calls]

    own = ["OverflowError", "TypeError", "UnicodeEncodeError"]
    assert evaluate(server, use) == ["SqliteError"] * 5 + own


def test_sql_reaches_no_other_file_and_no_setting_of_the_host(server, folder):
    denied = [
        f"ATTACH '{folder}/.spin/sqlite_key_value.db' AS stolen",
        f"ATTACH '{folder}/' || 'made.db' AS made",
        "ATTACH ':memory:' AS hoard",
        f"VACUUM INTO '{folder}/made.db'",
        f"PRAGMA temp_store_directory = '{folder}'",
        "PRAGMA hard_heap_limit = 1",
        "PRAGMA writable_schema = ON",
        "SELECT file FROM pragma_database_list",
        "SELECT load_extension('missing')",
    ]
    for statement, result in zip(denied, evaluate(server, sql, *denied), strict=True):
        assert "authoriz" in result, statement
    assert not (folder / "made.db").exists()
    usual = ["VACUUM", "PRAGMA synchronous = OFF", "PRAGMA synchronous", "PRAGMA foreign_keys"]
    assert evaluate(server, sql, *usual) == [[], [], [{"synchronous": 2}], [{"foreign_keys": 1}]]


def test_full_text_search_and_json_work(server):
    *_, found = evaluate(
        server,
        sql,
        "CREATE VIRTUAL TABLE notes USING fts5(text)",
        """INSERT INTO notes SELECT value FROM json_each('["red fox", "blue bird"]')""",
        "SELECT text FROM notes WHERE notes MATCH 'fox'",
    )
    assert found == [{"text": "red fox"}]


def test_nothing_of_a_connection_outlives_its_request(server):
    def abandon(call):
        database = call.sqlite.open()
        for statement in ("CREATE TEMP TABLE left (a)", "BEGIN", "DELETE FROM old"):
            database.execute(statement)
        call.os.abort()

    assert server.client.get("/", headers=script(abandon)).status_code == 500
    results = evaluate(
        server, sql, "UPDATE old SET text = text RETURNING text", "SELECT * FROM left"
    )
    assert results == [[{"text": "kept"}], "no such table: left"]


def test_results_files_and_connections_are_bounded(server):
    def hoard(call):
        return len([call.sqlite.open() for _ in range(100)])

    wide = "SELECT " + ", ".join(["zeroblob(2000000)"] * 1000)
    for result in evaluate(server, sql, ENDLESS % "i", "SELECT randomblob(3000000)", wide):
        assert "over 2 MiB" in result
    full = f"CREATE TABLE full AS {ENDLESS % 'randomblob(100000)'}"
    assert evaluate(server, sql, full, path="/other") == ["the database or its disk is full"]
    assert server.client.get("/", headers=script(hoard)).status_code == 500
    assert server.logged("limits.host_memory_mib")


def test_a_client_that_leaves_stops_its_query(server, folder):
    def is_locked():
        with closing(sqlite3.connect(folder / ".spin/sqlite_db.db", timeout=0)) as database:
            try:
                database.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True
        return False

    url, headers = httpx.URL(server.url), script(sql, "BEGIN IMMEDIATE", ENDLESS % "count(*)")
    with socket.create_connection((url.host, url.port)) as client:
        client.sendall(
            f"GET / HTTP/1.1\r\nhost: a\r\nx-script: {headers['x-script']}\r\n\r\n".encode()
        )
        eventually(is_locked)
    assert eventually(lambda: not is_locked())


def test_a_query_ends_with_its_requests_time(tmp_path):
    manifest = write_manifest(tmp_path / "spin.toml", STATE, source=app_guest())
    with serve(manifest, *write_limits(tmp_path, request_timeout_seconds=2)) as server:
        slow_steps = ENDLESS % "count(randomblob(10000000))"
        assert server.client.get("/", headers=script(sql, slow_steps)).status_code == 504
        assert server.logged("app/main failed on GET .* it ran for over 2 s")


def test_an_acknowledged_write_survives_kill(tmp_path):
    def write(call, number):
        call.key_value.open().set(f"key {number}", "value")
        call.sqlite.open().execute("INSERT INTO numbers VALUES (?)", [number])

    def read(call):
        rows = call.sqlite.open().execute("SELECT n FROM numbers")
        return call.key_value.open().keys(), [row["n"] for row in rows]

    def keep_writing(first):
        with suppress(httpx.TransportError):
            for number in itertools.count(first, 4):
                evaluate(server, write, number)
                acknowledged.append(number)

    acknowledged = []
    manifest = write_manifest(tmp_path / "spin.toml", STATE, source=app_guest())
    seeds = "--sqlite", "CREATE TABLE numbers (n)", "--key-value", "seed=1"
    with serve(manifest, *seeds) as server, ThreadPoolExecutor(4) as threads:
        writers = threads.map(keep_writing, range(4))
        try:
            eventually(lambda: len(acknowledged) >= 40)
        finally:
            server.process.kill()
        list(writers)
    with serve(manifest) as server:
        keys, numbers = evaluate(server, read)
    assert set(keys) >= {"seed", *(f"key {number}" for number in acknowledged)}
    assert set(numbers) >= set(acknowledged)
