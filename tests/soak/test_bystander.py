"""While A sends each of the worst inputs that we know, B goes on getting the same answers.

`make test` has tiny models, a few clients and no assertion on time. `make soak` has real models and
every row, holds B to its speed on a quiet host, and prints the figures.
"""

import re
import statistics
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import pytest

from tests.soak.api_rows import API_ROWS, embeddings, images, rerank
from tests.soak.guest_rows import GUEST_ROWS, WARMING
from tests.soak.hosts import (
    DATABASE_MIB,
    IS_LONG,
    PATIENCE_SECONDS,
    api_host,
    app_host,
    request,
    tracebacks,
)
from tests.soak.rows import STORY, Clients, sdk
from tests.support import hostile
from tests.support.server import eventually

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

MOST_SLOWDOWN, CEASING_SECONDS, MOST_HEALTH_SECONDS = 3, 2, 0.25
MOST_STORED_MIB = 3 * 2 * DATABASE_MIB
MOST_KEPT_MIB = 96
"""Once A has gone, for caches, threads and idle SQL workers. Wiped slots have their own limit."""
LEAST_SECONDS = 2 if IS_LONG else 0.1

STATE = """
store, db = key_value.open(), sqlite.open()
store.set("note", "kept")
result = store.get("note"), db.execute("SELECT 6 * 7 AS answer")
"""
APP_PROBES = {
    "health": request("/.well-known/spin/health", method="GET"),
    "ping": request("/wat/ping"),
    "state": sdk(STATE),
    "embed": sdk(f"result = llm.generate_embeddings('embedder', {STORY!r}).packed"),
    "tokens": request("/wat/infer", STORY.encode()),
}
API_PROBES = {
    "health": request("/health", method="GET"),
    "ping": request("/v1/models/model", method="GET"),
    "embed": embeddings(STORY),
    "tokens": request(
        "/infer",
        {"model": "model", "prompt": STORY, "options": {"maxTokens": 8, "temperature": 0}},
    ),
}


class Bystander:
    """B, with its answers and its times on a quiet host."""

    def __init__(self, host, probes, warming):
        self.host, self._probes = host, probes
        for asked in warming:
            assert (answer := host.ask("greedy", asked))[0] == 200, answer
        self._expected = {name: host.ask("bystander", asked) for name, asked in probes.items()}
        assert {status for status, _ in self._expected.values()} == {200}, self._expected
        self.watch("favourite", 0)
        with peaks(host, 0):  # Watching takes its part of the cores, here as in each row.
            times = self.watch("bystander", 2 * LEAST_SECONDS)
        self.quiet = {name: statistics.mean(each) for name, each in times.items()}

    def watch(self, tenant, seconds, is_over=lambda: True):
        """Checks each answer, and gives the times of each kind of request."""
        began, times = time.monotonic(), defaultdict(list)
        while not times or time.monotonic() - began < seconds or not is_over():
            assert time.monotonic() - began < PATIENCE_SECONDS, "A got no answer"
            for name, asked in self._probes.items():
                time.sleep(0.007 if IS_LONG else 0.02)  # Out of step with the host's ticks.
                sent = time.monotonic()
                answer = self.host.ask(tenant, asked)
                times[name].append(time.monotonic() - sent)
                assert answer == self._expected[name], name
        return times


@pytest.fixture(scope="module", autouse=True)
def prompt_threads():
    """Or B's client would wait 5 ms for the GIL behind A's, and blame the host."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0001)
    yield
    sys.setswitchinterval(usual)


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    with app_host(tmp_path_factory.mktemp("apps"), IS_LONG) as host:
        yield Bystander(host, APP_PROBES, WARMING)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_host(tmp_path_factory.mktemp("api"), IS_LONG) as host:
        warming = [rerank(["a"]), images(hostile.blank_png(8, 8))] if IS_LONG else []
        yield Bystander(host, API_PROBES, warming)


@pytest.fixture(scope="module")
def table():
    """For each row, its figures and their bounds."""
    yield (rows := {})
    if IS_LONG and rows:
        heads = max(rows.values(), key=len)
        print("\n\nEach of B's requests has its mean time over that alone; ! marks a miss.\n")
        print("".join(f"{head:>11}" for head in heads))
        for name, figures in rows.items():
            cells = (_cell(*figures[head]) if head in figures else "" for head in heads)
            print("".join(f"{cell:>11}" for cell in cells), name)


def _cell(value, bound):
    return f"{'!' * (value > bound)}{round(value, 2)}"


@contextmanager
def peaks(host, idle):
    """The most MiB by which it has grown, and that A has stored."""
    done, most = threading.Event(), {"memory": 0, "disk": 0}

    def sample():
        weighed = 0
        while True:
            is_last = done.wait(0.05)
            # Exact figures are dear, so they are taken only when a rough one has risen.
            rough = host.total(lambda process: process.memory_info().rss) >> 20
            if rough > weighed + 8:
                weighed, most["memory"] = rough, max(most["memory"], host.held_mib() - idle)
            most["disk"] = max(most["disk"], host.stored_mib("greedy"))
            if is_last:
                return

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield most
    finally:
        done.set()
        sampler.join()


def cases(fixture, groups):
    for group, rows in groups.items():
        for row in rows:
            skip = row.is_long and not IS_LONG
            mark = pytest.mark.skipif(skip, reason="it takes seconds; run `make soak`")
            yield pytest.param(fixture, row, id=f"{fixture}, {group}: {row.name}", marks=mark)


@pytest.mark.parametrize(("kind", "row"), [*cases("apps", GUEST_ROWS), *cases("api", API_ROWS)])
def test_b_is_not_harmed(request, table, kind, row):
    bystander = request.getfixturevalue(kind)
    host, server = bystander.host, bystander.host.server
    if row.before:
        row.before(host)
    clients, workers, logged = (
        Clients(host, row, not IS_LONG),
        host.model_workers(),
        len(server.log()),
    )
    mark = row.raises and server.metric(row.raises)

    def is_over():
        return clients.are_answered() and (not row.raises or server.metric(row.raises) > mark)

    idle, wiped = host.held_mib(), host.wiped_mib()
    with peaks(host, idle) as most:
        with clients.asking():
            times = bystander.watch(row.bystander, LEAST_SECONDS, is_over)
        left = time.monotonic()
        eventually(lambda: host.is_idle() and not server.metric("requests_in_flight"))
        ceased = time.monotonic() - left
    kept = host.held_mib() - idle - (host.wiped_mib() - wiped)

    slowdowns = {name: statistics.mean(times[name]) / bystander.quiet[name] for name in times}
    del slowdowns["health"]  # It is no tenant's request, and is held to its longest time.
    # In a flood, all but the first also wait for A's own work.
    pick = max if row.count == 1 else min
    refused = pick((seconds for *_, seconds in clients.answers if row.refusal), default=0)
    figures = {name: (slowdown, MOST_SLOWDOWN) for name, slowdown in slowdowns.items()}
    figures["health, s"] = max(times["health"]), MOST_HEALTH_SECONDS
    figures["refused, s"] = refused, row.seconds
    figures["ceased, s"] = ceased, CEASING_SECONDS
    sizes = {"MiB": (most["memory"], row.mib), "kept MiB": (kept, MOST_KEPT_MIB)}
    sizes["disk MiB"] = most["disk"], MOST_STORED_MIB
    table[f"{kind}: {row.name}"] = figures | sizes

    log = server.log()[logged:]
    for status, body, _ in clients.answers:
        told = body.decode(errors="replace") + "".join(re.findall(r".*greedy.*\n", log))
        assert (status == 200) == (row.refusal is None), told[:2000]
        assert re.search(row.refusal or "", told), told[:2000]
    assert row.bystander not in log
    assert not tracebacks(log), log
    assert host.model_workers() == workers
    checked = figures | sizes if IS_LONG else sizes
    assert not {name: value for name, (value, bound) in checked.items() if value > bound}
