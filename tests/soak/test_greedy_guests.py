"""While one app's guests take all that they can, another app goes on getting the same answers.

`make soak` sends more of them, and holds the bystander to its speed on a quiet host.
"""

import os
import select
import statistics
import time
from contextlib import suppress
from http.client import HTTPConnection

import psutil
import pytest

from benchmarks import greed
from tests.support.hub import SMOL, snapshot
from tests.support.scripts import write_config
from tests.support.server import eventually, start
from tests.support.tiny_models import tiny_model

IS_LONG = bool(os.environ.get("WASMLLM_LONG_SOAK"))
MOST_SLOWDOWN, CEASING_SECONDS = 3, 2
APP_MIB, INSTANCE_MIB, HOST_MIB = 1024 if IS_LONG else 256, 64, 64
GUESTS = 48 if IS_LONG else 6
HOARDING_SQL = b"""WITH RECURSIVE n(x) AS (VALUES (1) UNION ALL SELECT x + 1 FROM n)
    SELECT count(*), max(x), (SELECT randomblob(8e6)), (SELECT randomblob(8e6)) FROM
    (SELECT randomblob(8e6) AS a, randomblob(8e6) AS b LIMIT 1), n WHERE a != b"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("greed")
    limits = f"app_memory_mib = {APP_MIB}\ninstance_memory_mib = {INSTANCE_MIB}"
    limits += f"\nhost_memory_mib = {HOST_MIB}"
    models = {"model": snapshot(SMOL) if IS_LONG else tiny_model()}
    config = write_config(folder, models, f"[limits]\n{limits}")
    with start("up", "--runtime-config-file", config, *greed.write_apps(folder)) as server:
        yield server


def port(server):
    return int(server.url.rpartition(":")[2])


def bystander(server):
    """Its answers, and how long they took."""
    began, answers = time.monotonic(), []
    for path in ("/.well-known/spin/health", "/ping", "/infer"):
        connection = HTTPConnection("127.0.0.1", port(server), timeout=120)
        connection.request("POST", path, b"Once upon a time", {"host": "bystander.localhost"})
        response = connection.getresponse()
        answers.append((response.status, response.read()))
        connection.close()
    return answers, time.monotonic() - began


@pytest.fixture(scope="module")
def quiet(server):
    answers, seconds = zip(*(bystander(server) for _ in range(9)), strict=True)
    assert {status for status, _ in answers[0]} == {200}
    return answers[0], statistics.median(seconds)


def total(server, measure):
    host, amount = psutil.Process(server.process.pid), 0
    for process in [host, *host.children(recursive=True)]:
        with suppress(psutil.Error):
            amount += measure(process)
    return amount


def held_mib(server):
    return total(server, lambda process: process.memory_full_info().uss) >> 20


def is_idle(server):
    """No thread of any of its processes wants a core, and none is paused."""

    def busy(process):
        states = (psutil.Process(thread.id).status() for thread in process.threads())
        return sum(state in (psutil.STATUS_RUNNING, psutil.STATUS_STOPPED) for state in states)

    return not any(total(server, busy) for _ in range(3))


def answered(clients):
    return select.select(clients, [], [], 0)[0]


ROWS = [pytest.param(GUESTS, *work, id=name) for name, work in greed.WORK.items()]
ROWS += [pytest.param(190, "/spin", b"", id="190 compute")] * IS_LONG


@pytest.mark.parametrize(("count", "path", "body"), ROWS)
def test_the_bystander_is_not_harmed_and_the_work_ends_with_its_requests(
    server, quiet, count, path, body
):
    expected, alone = quiet
    with greed.requests(port(server), count, path, body) as clients:
        time.sleep(1 if IS_LONG else 0.1)
        answers, seconds = zip(*(bystander(server) for _ in range(9)), strict=True)
        assert len(answered(clients)) < count, server.log()[-2000:]
    left = time.monotonic()
    eventually(lambda: is_idle(server))
    ceased, slowdown = time.monotonic() - left, statistics.mean(seconds) / alone
    print(f"\nB took {slowdown:.1f} times as long, and A's work ceased after {ceased:.2f} s")
    assert all(each == expected for each in answers)
    assert (slowdown <= MOST_SLOWDOWN and ceased <= CEASING_SECONDS) or not IS_LONG


@pytest.mark.parametrize(
    ("path", "body", "each_mib"),
    [("/hold", bytes(56), 56), ("/query", HOARDING_SQL, 32)],
    ids=["in instances", "in statements"],
)
def test_an_app_that_hoards_memory_is_held_to_its_limit(server, quiet, path, body, each_mib):
    idle, logged, fitting = held_mib(server), len(server.log()), APP_MIB // each_mib
    with greed.requests(port(server), count := 3 * fitting, path, body) as clients:
        peak = 0

        def the_rest_are_refused():
            nonlocal peak
            peak = max(peak, held_mib(server) - idle)
            return len(answered(clients)) >= count - fitting

        assert bystander(server)[0] == quiet[0]
        eventually(the_rest_are_refused)
        assert bystander(server)[0] == quiet[0]
        assert {client.recv(10)[-1:] for client in answered(clients)} == {b"5"}
    print(f"\nWith a limit of {APP_MIB} MiB, the host grew by {peak} MiB")
    assert "guests of greedy would hold over" in server.log()[logged:]
    assert "bystander" not in server.log()[logged:]
    running = 3 * psutil.cpu_count()
    assert peak <= APP_MIB + running * (INSTANCE_MIB + HOST_MIB)
    eventually(lambda: is_idle(server))
