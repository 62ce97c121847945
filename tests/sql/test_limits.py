"""Whatever SQL costs is bounded, charged to the app that ran it, and ends with its request."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import apsw
import psutil
import pytest

from tests.support.guests import ROOT
from tests.support.server import eventually
from wasmllm.capabilities.state import database, remote
from wasmllm.capabilities.state.key_value import KeyValue
from wasmllm.capabilities.state.sqlite import INTERFACES
from wasmllm.errors import ComponentError
from wasmllm.sandbox import Interrupted
from wasmllm.sql.connection import StateError
from wasmllm.sql.pool import IDLE_WORKERS

MIB = 1 << 20
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n %s)"
ENDLESS = NUMBERS % ""
LONG = "printf('%.*c', 4000000, 'a')"
UNSTOPPABLE = [
    f"{ENDLESS} SELECT count(*) FROM n",
    # Each is one step of hours, which no interrupt or progress handler would reach.
    f"SELECT instr({LONG} || {LONG}, {LONG} || 'b')",
    f"SELECT trim({LONG}, printf('%.*c', 400000, 'b') || 'a')",
]


def rows(count, size):
    return f"{NUMBERS % f'LIMIT {count}'} SELECT i, randomblob({size}) AS data FROM n"


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def temporary_bytes(process):
    files = [f"/proc/{process.pid}/fd/{each}" for each in os.listdir(f"/proc/{process.pid}/fd")]  # noqa: PTH208
    return sum(status.st_size for status in map(os.stat, files) if not status.st_nlink)


@pytest.mark.parametrize("statement", UNSTOPPABLE)
def test_a_statement_ends_with_its_request(open_app, statement):
    app = open_app()
    sql = app.connect()
    sql("CREATE TABLE t (a)"), sql("BEGIN"), sql("INSERT INTO t VALUES (1)")
    process = sql.process()
    idle = process.cpu_times().user
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(sql, statement)
        eventually(lambda: running.done() or process.cpu_times().user > idle + 0.1)
        sql.guest.cancel("the client left")
        with pytest.raises(Interrupted, match="the client left"):
            running.result()
    eventually(lambda: is_gone(process))
    assert app.connect()("INSERT INTO t VALUES (2) RETURNING rowid") == [(1,)]
    with pytest.raises(Interrupted, match="request_timeout_seconds"):
        app.connect(app.guest(timeout=0.1))(statement)


def test_no_worker_outlives_a_host_that_is_killed(tmp_path):
    program = f"""
import contextlib, pathlib
from tests.support.sql import App
sql = App(pathlib.Path({str(tmp_path)!r}), contextlib.ExitStack()).connect()
print(sql.process().pid, flush=True)
sql({UNSTOPPABLE[1]!r})
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=-1) as host:
        worker = psutil.Process(int(host.stdout.readline()))
        parent = worker.parent()
        eventually(lambda: worker.cpu_times().user > 0.1)
        host.kill()
    eventually(lambda: is_gone(worker) and is_gone(parent))


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT " + ", ".join(["randomblob(1900000)"] * 50),
        "SELECT " + ", ".join(["zeroblob(1900000)"] * 2000),
        "SELECT " + ", ".join(f"max(randomblob(1900000 + {i})) IS NULL" for i in range(50)),
        # Compiling it copies the first subquery 2 ** 30 times.
        "WITH v0(a) AS (SELECT 1), "
        + ", ".join(f"v{i + 1}(a) AS (SELECT a + a FROM v{i})" for i in range(30))
        + " SELECT a FROM v30",
        # It reads on to the end before it reports that it ran out.
        f"SELECT json_group_array(hex(data)) FROM ({rows(20_000, 5000)})",
        f"{ENDLESS} SELECT median(i) FROM n",
        f"SELECT 1 /* {'x' * 3_000_000} */",
    ],
    ids=["wide", "zeros", "aggregates", "subqueries", "json", "median", "text"],
)
def test_memory_is_refused_to_the_guest_that_wants_too_much(open_app, statement):
    app = open_app(host_memory_mib=16)
    sql, beside = app.connect(), app.connect()
    with pytest.raises(StateError, match=r"limits\.host_memory_mib"):
        sql(statement)
    status = open(f"/proc/{sql.process().pid}/status").read()  # noqa: PTH123, SIM115
    assert int(status.partition("VmHWM:")[2].split()[0]) << 10 < 100 * MIB
    assert sql("SELECT length(randomblob(1900000))") == beside("SELECT 1900000")


def test_what_sql_keeps_is_on_the_ledger_and_takes_nothing_from_others(open_app):
    app, neighbour = open_app(host_memory_mib=16), open_app("b", host_memory_mib=16)
    guest = app.guest()
    connections = [app.connect(guest) for _ in range(4)]
    for number in range(40):
        connections[number % 4](f"SELECT length('{number}{'x' * 1_000_000}')")
    assert app.ledger.memory.held < 8 * MIB

    def hoard():
        for number in range(100):
            connections[0](f"CREATE TEMP VIEW v{number} AS SELECT '{'x' * 500_000}'")

    with pytest.raises(StateError, match=r"limits\.host_memory_mib"):
        hoard()
    assert 12 * MIB < app.ledger.memory.held < 20 * MIB
    for each in (app, neighbour):
        each.store().set("key", bytes(1_900_000))
        assert each.connect()("SELECT length(randomblob(1900000))") == [(1_900_000,)]
    app.stack.close()
    assert app.ledger.memory.held == 0


@pytest.mark.parametrize(
    "statement",
    [
        f"CREATE TEMP TABLE t AS {rows(1000, 100_000)}",
        f"CREATE TABLE attached.t AS {rows(1000, 100_000)}",
        f"{rows(1000, 100_000)} ORDER BY data",
        f"SELECT count(DISTINCT data) FROM ({rows(1000, 100_000)})",
        f"WITH m AS MATERIALIZED ({rows(1000, 100_000)}) SELECT max(length(data)) FROM m",
        f"SELECT max(c) FROM (SELECT count(*) OVER () c, data FROM ({rows(1000, 100_000)}) "
        "ORDER BY data)",
    ],
    ids=["table", "attached", "sort", "distinct", "materialized", "window"],
)
def test_temporary_files_are_bounded(open_app, statement):
    app = open_app(database_mib=8)
    sql = app.connect()
    sql("ATTACH '' AS attached")
    with pytest.raises(StateError, match=r"temporary .* over 8 MiB.*limits\.database_mib"):
        sql(statement)
    assert temporary_bytes(sql.process()) <= 8 * MIB
    sql.connection.close()
    sql = app.connect(sql.guest)
    assert sql(f"SELECT count(DISTINCT data) FROM ({rows(50, 100_000)})") == [(50,)]


def test_an_apps_requests_share_its_room_for_temporary_files(open_app):
    app, neighbour = open_app(database_mib=8), open_app("b", database_mib=8)
    fill = f"CREATE TEMP TABLE t AS {rows(60, 100_000)}"
    first, second = app.connect(), app.connect()
    first(fill)
    with pytest.raises(StateError, match="temporary"):
        second(fill)
    neighbour.connect()(fill)
    first.guest.close()
    second(fill)


def test_a_file_that_is_nearly_full_can_be_indexed_and_vacuumed(open_app, caplog):
    sql = open_app(database_mib=8).connect()
    sql(f"CREATE TABLE t AS {rows(70, 100_000)}")
    for statement in ("CREATE INDEX i ON t (i)", "VACUUM", "VACUUM", "UPDATE t SET i = -i"):
        sql(statement)
    with pytest.raises(StateError, match=r"limits\.database_mib"):
        sql("INSERT INTO t SELECT * FROM t")
    assert "a write of a failed" in caplog.text
    assert sql("SELECT count(*), min(i) FROM t") == [(70, -70)]


@pytest.mark.parametrize("opening", [(), ("BEGIN", "SELECT count(*) FROM t")])
def test_the_log_is_bounded_beside_a_reader_and_recovers(open_app, opening):
    app = open_app(database_mib=4)
    writer, reader = app.connect(), app.connect()
    writer(f"CREATE TABLE t AS {rows(10, 100_000)}")
    reader("BEGIN"), reader("SELECT count(*) FROM t")

    def update(times):
        for _ in range(times):
            try:
                for statement in (*opening, "UPDATE t SET data = randomblob(100000)"):
                    writer(statement)
            finally:
                if opening:
                    writer("COMMIT")

    with pytest.raises(StateError, match=r"log has 4 MiB.*limits\.database_mib"):
        update(50)
    assert app.file.with_name("rows.db-wal").stat().st_size < 8 * MIB
    assert writer("SELECT count(*) FROM t") == [(10,)]
    reader("COMMIT")
    update(10)


def test_the_log_of_a_linked_file_is_bounded(open_app, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/rows.db").symlink_to(tmp_path / "elsewhere.db")
    app = open_app(database_mib=4)
    writer, reader = app.connect(), app.connect()
    writer(f"CREATE TABLE t AS {rows(10, 100_000)}")
    reader("BEGIN"), reader("SELECT count(*) FROM t")
    with pytest.raises(StateError, match="log has 4 MiB"):
        [writer("UPDATE t SET data = randomblob(100000)") for _ in range(20)]


def test_the_log_of_a_store_is_bounded_too(open_app):
    app = open_app(database_mib=4)
    store = app.store()
    reading = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('BEGIN'); "
    reading += "print(c.execute('SELECT * FROM spin_key_value').fetchall(), flush=True); input()"
    command = [sys.executable, "-c", reading, app.store_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as backup:
        backup.stdout.readline()
        with pytest.raises(StateError, match="log has 4 MiB"):
            [store.set("key", os.urandom(MIB)) for _ in range(20)]
        backup.communicate(b"\n")
    store.set("key", b"again")


def test_writers_and_readers_of_a_small_file_take_turns_with_its_log(open_app, monkeypatch):
    monkeypatch.setattr(database, "_FULL_LOG_ATTEMPTS", 10_000)  # On a busy machine.
    app = open_app(database_mib=1)
    app.connect()(f"CREATE TABLE t AS {rows(6, 100_000)}")

    def use(sql):
        for _ in range(15):
            sql("UPDATE t SET data = randomblob(100000)"), sql("SELECT max(data) FROM t")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(use, [app.connect() for _ in range(3)]))


@pytest.mark.parametrize("returned", ["data", ", ".join("*" * 50)], ids=["values", "names"])
def test_a_write_whose_result_is_refused_is_not_committed(open_app, returned):
    sql = open_app(host_memory_mib=16).connect()
    sql(f"CREATE TABLE t ({'i' * 50_000}, data)")
    size = 100_000 if returned == "data" else 1
    with pytest.raises(StateError, match="over 2 MiB"):
        sql(f"INSERT INTO t {rows(30, size)} RETURNING {returned}")
    sql("INSERT INTO t VALUES (1, 2)")
    assert sql("SELECT count(*) FROM t") == [(1,)]


def test_a_statement_that_fills_temporary_files_offers_its_turn(open_app, monkeypatch):
    monkeypatch.setattr(remote, "SLICE_SECONDS", 60)  # As if none ever passed in silence.
    sql, offers = open_app().connect(), []
    monkeypatch.setattr(sql.guest, "pace", lambda *_: offers.append(None))
    sql(f"CREATE TEMP TABLE t AS {rows(100, 100_000)}")
    assert len(offers) > 10


def test_memory_that_a_worker_does_not_give_back_stays_on_the_ledger(open_app):
    app = open_app(app_memory_mib=256)
    hoarder, keeper = app.connect(guest := app.guest()), app.connect(guest)
    for number in range(300):
        hoarder(f"CREATE TEMP VIEW v{number} AS SELECT '{'x' * 50_000}'")
    keeper("CREATE TEMP VIEW last AS SELECT " + ", ".join(["1"] * 2000))
    hoarder.connection.close()
    held = keeper.process().memory_full_info().uss
    assert 0.9 * held < app.ledger.memory.held < held + 2 * MIB


def test_closing_gives_back_the_room_for_temporary_files(open_app):
    app = open_app(database_mib=8)
    first, fill = app.connect(), f"CREATE TEMP TABLE t AS {rows(60, 100_000)}"
    first(fill), first.connection.close()
    app.connect()(fill)


def test_a_closing_whose_rollback_lengthens_a_temporary_file_loses_no_later_command(open_app):
    app = open_app()
    first = app.connect(app.guest(timeout=20))
    second, process = app.connect(first.guest), first.process()
    second("CREATE TABLE kept (a)"), second("BEGIN"), second("INSERT INTO kept VALUES (1)")
    first(f"CREATE TEMP TABLE t AS {rows(100, 3000)}"), first("BEGIN")
    while temporary_bytes(process) < 40_000:  # Only the table's first pages have left the cache.
        first(f"INSERT INTO t {rows(5, 3000)}")
    first.connection.close(), second.connection.close()
    assert app.connect(first.guest)("INSERT INTO kept VALUES (2) RETURNING rowid") == [(1,)]


def test_an_idle_worker_loads_no_large_schema(open_app):
    app = open_app()
    early, builder = app.connect(), app.connect()
    process = early.process()
    for number in range(30):
        builder(f"CREATE VIEW v{number} AS SELECT '{'x' * 500_000}'")
    early.guest.close()
    eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
    assert process.memory_full_info().uss < 16 * MIB
    assert app.connect()("SELECT count(*) FROM v29") == [(1,)]


def test_a_statement_that_has_run_keeps_no_large_value(open_app):
    app = open_app(host_memory_mib=16)
    sql, store, before = app.connect(), app.store(), apsw.memory_used()
    store.set("key", bytes(1_900_000)), store.get("k" * 1_900_000)
    assert apsw.memory_used() - before < MIB
    for number in range(20):
        assert sql(f"SELECT {number}, length(?)", bytes(1_900_000)) == [(number, 1_900_000)]


def test_a_worker_that_lags_behind_many_closings_is_kept(open_app):
    app = open_app()
    sql = app.connect()
    sql("CREATE TABLE t (a)"), sql("BEGIN"), sql("INSERT INTO t VALUES (1)")
    (process := sql.process()).suspend()
    for _ in range(2000):
        app.connect(sql.guest).connection.close()
    process.resume()
    sql("COMMIT")


def test_a_store_in_a_file_that_sql_can_change_runs_in_the_worker(open_app):
    app = open_app(store_name="rows.db")
    endless = f"SELECT count(*) FROM ({ENDLESS} SELECT i FROM n)"
    store = app.store()
    store.set("key", b"value")
    app.connect()(f"CREATE TRIGGER g AFTER DELETE ON spin_key_value BEGIN {endless}; END")
    assert store.get("key") == b"value"
    assert store.session._connection._loan  # In the host, the next call would never end.
    with pytest.raises(Interrupted, match="request_timeout_seconds"):
        app.store(app.guest(timeout=0.3)).delete("key")


def test_a_stores_keys_are_charged_and_can_be_given_up_while_they_are_read(open_app, monkeypatch):
    app = open_app()
    store = app.store(guest := app.guest())
    guest.host(KeyValue).set_many(store, ((f"{n:0100}", b"") for n in range(5000)))
    idle, held = app.ledger.memory.held, []
    monkeypatch.setattr(guest, "pace", lambda: held.append(app.ledger.memory.held - idle))
    assert len(store.get_keys()) == 5000
    assert (max(held) > MIB, app.ledger.memory.held) == (True, idle)
    monkeypatch.setattr(guest, "pace", lambda: (guest.check(), guest.cancel("the client left")))
    with pytest.raises(Interrupted):
        store.get_keys()
    guest.close()
    app.store().set("after", b"")
    assert len(app.store().get_keys()) == 5001


def test_a_lock_that_is_never_released_names_the_wait(open_app, monkeypatch):
    app = open_app()
    monkeypatch.setattr(database, "LOCK_PATIENCE_SECONDS", 0.05)
    app.connect()("BEGIN IMMEDIATE")
    with pytest.raises(StateError, match=r"^database is locked: .* at most 0.05 s"):
        app.connect()("BEGIN IMMEDIATE")


def test_a_writer_is_woken_when_its_turn_comes(open_app, monkeypatch):
    app = open_app()
    first, second = app.connect(), app.connect()
    first("CREATE TABLE t (a)"), first("BEGIN IMMEDIATE")
    connection, attempts = second.connection._session._connection, []
    execute = connection.execute
    monkeypatch.setattr(connection, "execute", lambda *x: attempts.append(x) or execute(*x))
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(second, "INSERT INTO t VALUES (2)")
        eventually(lambda: first.connection._session._database.waiting)
        first(f"INSERT INTO t {NUMBERS % 'LIMIT 500000'} SELECT min(i) FROM n"), first("COMMIT")
        waiting.result()
    assert (first("SELECT a FROM t"), len(attempts)) == ([(1,), (2,)], 2)


def test_a_writer_waits_for_another_program(open_app):
    app = open_app()
    sql = app.connect()
    with closing(apsw.Connection(str(app.file))) as other, ThreadPoolExecutor(1) as threads:
        other.execute("BEGIN IMMEDIATE")
        waiting = threads.submit(sql, "CREATE TABLE t (a)")
        eventually(lambda: sql.connection._session._database.waiting)
        other.execute("COMMIT")
        waiting.result()


def test_a_crash_costs_one_guest_its_transaction_and_nothing_else(open_app):
    app = open_app()
    sql, beside = app.connect(), app.connect()
    sql("CREATE TABLE t AS SELECT 1"), beside("CREATE TEMP TABLE mine AS SELECT 2")
    sql("BEGIN"), sql("DELETE FROM t")
    parent = sql.process().parent()
    sql.process().send_signal(signal.SIGSEGV)
    parent.kill()
    eventually(lambda: is_gone(parent))
    with pytest.raises(StateError, match="crashed"):
        sql("INSERT INTO t VALUES (3)")
    with pytest.raises(StateError, match="lost"):
        sql("INSERT INTO t VALUES (4)")
    assert app.connect(sql.guest)("SELECT * FROM t") == [(1,)]
    assert beside("SELECT * FROM mine") == [(2,)]


@pytest.mark.parametrize("method", ["changes", "last-insert-rowid"])
def test_a_call_with_no_error_to_give_ends_its_guest_after_a_crash(open_app, method):
    sql = open_app().connect()
    answer = INTERFACES[1].answer(f"[method]connection.{method}")
    assert answer(sql.guest, [sql.connection]) == 0
    sql.process().kill()
    with pytest.raises(ComponentError, match=f"its call to {method} failed.*crashed"):
        answer(sql.guest, [sql.connection])


def test_workers_are_kept_for_their_app_alone_and_hold_no_secret(open_app, monkeypatch):
    monkeypatch.setenv("SPIN_VARIABLE_TOKEN", "secret")
    app = open_app()
    burst = [app.connect() for _ in range(IDLE_WORKERS + 3)]
    processes = [sql.process() for sql in burst]
    assert "SPIN_VARIABLE_TOKEN" not in processes[0].environ()
    burst[0]("SELECT length(randomblob(15000000))")
    for sql in burst:
        sql.guest.close()
    eventually(lambda: sum(map(is_gone, processes)) == 3)
    assert is_gone(processes[0])
    assert app.connect().process() in processes
    assert open_app("b").connect().process() not in processes
    app.stack.close()
    assert all(map(is_gone, processes))
