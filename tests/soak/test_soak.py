"""Mixed requests from honest tenants, beside a hostile one, while workers are killed.

`WASMLLM_SOAK_REQUESTS` sets how many, and `make soak` has 100,000.
"""

import ast
import itertools
import os
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.soak.guest_rows import ENDLESS, GUEST_ROWS, WARMING
from tests.soak.hosts import IS_LONG, WEIGHTS, app_host, request, send, tracebacks
from tests.soak.rows import STORY, Clients, sdk
from tests.support.server import eventually
from wasmllm.capabilities.state.local import IDLE_CONNECTIONS
from wasmllm.sandbox.spares import MAX_POOLS, RESIDENT_BYTES, SLOTS
from wasmllm.sql.pool import IDLE_WORKERS

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

REQUESTS = int(os.environ.get("WASMLLM_SOAK_REQUESTS", 100_000 if IS_LONG else 600))
CLIENTS = 16
REQUESTS_A_ROW, REQUESTS_A_SQL_KILL = 100, max(200, REQUESTS // 200)
REQUESTS_A_MODEL_KILL = max(200, REQUESTS // 20)
"""More would measure only the back-off, which doubles for whoever is in a worker as it dies."""
HONEST = ("bystander", "favourite")
SLACK = {"threads": 16, "descriptors": 1, "MiB": 100}
"""A few threads start when first needed, a connection may wait for reuse, and caches fill up."""


def streamed(prompt, options):
    return sdk(f"""
        def pieces():
            try:
                yield from llm.stream('model', {prompt!r}, {options})
            except llm.LlmError as error:
                yield f'<failed>{{error}}'
        result = http.Response(pieces())
    """)


EXPLORING = f"""
context, result = llm.Context('model', {STORY!r}), []
for _ in range(4):
    with context.fork() as fork:
        result += fork.candidates(1)
    context.append(result[-1].id)
"""
# Each kind has its share of the requests, and some that always get the same answer.
KINDS = {
    "ping": (54, [request("/wat/ping")]),
    "hello": (16, [sdk("result = request.text().upper()", b"hello %d" % n) for n in range(9)]),
    "infer": (3, [request("/wat/infer", (STORY * n).encode()) for n in range(1, 9)]),
    "stream": (2, [streamed(STORY * n, f"seed={n}, max_tokens={4 * n}") for n in range(1, 7)]),
    "regex": (1, [streamed("歪", "seed=0, regex='[a-z]{12}'")]),
    "context": (1, [sdk(EXPLORING)]),
    "embed": (
        3,
        [
            sdk(f"result = llm.generate_embeddings('embedder', {[STORY[:n], STORY]}).packed")
            for n in (5, 50)
        ],
    ),
    "mistake": (
        2,
        [
            sdk(f"llm.infer('model', {STORY!r} * 999)"),
            sdk("llm.infer('model', 'a', top_p=7)"),
            sdk("llm.infer('model', 'a', regex='(')"),
            sdk("llm.infer('secret', 'a')"),
            sdk("llm.generate_embeddings('model', 'a')"),
        ],
    ),
    "trap": (1, [sdk(f"stream = llm.stream('model', 'a', {ENDLESS}); os._exit(1)")]),
    "leave": (1, [streamed(STORY, ENDLESS)]),
    "key-value": (8, []),
    "sql": (8, []),
}
CHECKED = {kind: some for kind, (_, some) in KINDS.items() if some and kind != "leave"}
STATUSES = {"mistake": 400, "trap": 500}
WRITES = {
    "key-value": """
        store, number = key_value.open(), request.text()
        store.set(number, number)
        result = store.increment('count')
    """,
    "sql": """
        db = sqlite.open()
        with db.transaction():
            db.execute('INSERT INTO written VALUES (?)', [int(request.text())])
            result = db.execute('UPDATE tally SET count = count + 1 RETURNING count')[0]['count']
    """,
}
SCHEMA = """
db = sqlite.open()
db.execute('CREATE TABLE written (number INTEGER PRIMARY KEY)')
db.execute('CREATE TABLE tally AS SELECT 0 AS count')
"""
PAGES = {
    "key-value": """[n for store in [key_value.open()]
        for n in sorted(int(k) for k in store.keys() if k.isdigit() and int(k) > after)[:5000]
        if store.get(str(n)) == b'%d' % n]""",
    "sql": """[row['number'] for row in sqlite.open().execute(
        'SELECT number FROM written WHERE number > ? ORDER BY 1 LIMIT 5000', [after])]""",
}
TOTALS = {
    "key-value": "key_value.open().increment('count', 0)",
    "sql": "sqlite.open().execute('SELECT count FROM tally')[0]['count']",
}
EXCUSES = re.compile(rb"was killed by signal 9; try again|the statement crashed")


class Soak:
    def __init__(self, host):
        self.host, self.outcomes = host, Counter()
        self.acknowledged = {(tenant, kind): {} for tenant in HONEST for kind in WRITES}
        """For each write's number, the count that it was told."""
        self.doubtful = set()
        self._lock = threading.Lock()
        self.expected = self.answers()
        for tenant in HONEST:
            assert host.ask(tenant, sdk(SCHEMA))[0] == 200

    def answers(self):
        return {x: self.host.ask("bystander", x) for some in CHECKED.values() for x in some}

    def run(self, numbers, *, kills):
        """A request's number is its seed."""
        hostile_rows = [
            row for group in GUEST_ROWS.values() for row in group if not (row.is_long or row.before)
        ]
        random.Random(numbers[0]).shuffle(hostile_rows)
        due, done, left = threading.Semaphore(0), threading.Event(), iter(numbers)

        def hostile():
            for row in itertools.cycle(hostile_rows):
                with Clients(self.host, row, is_brief=True).asking():
                    due.acquire()
                self._count("hostile rows")
                if done.is_set():
                    return

        def honest():
            try:
                for number in itertools.takewhile(lambda _: not done.is_set(), left):
                    if number % REQUESTS_A_ROW == 0:
                        due.release()
                    if kills and number % REQUESTS_A_SQL_KILL == 0:
                        self._kill("SQL workers", self.host.sql_workers())
                    if kills and number % REQUESTS_A_MODEL_KILL == 0:
                        workers = eventually(self.host.model_workers)
                        self._kill("model workers", [random.Random(number).choice(workers)])
                    self._count(self._ask(number))
            finally:
                done.set()
                due.release()

        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            for running in [pool.submit(each) for each in [*[honest] * CLIENTS, hostile]]:
                running.result()

    def _ask(self, number):
        draw = random.Random(number)
        [kind] = draw.choices(list(KINDS), [share for share, _ in KINDS.values()])
        tenant = draw.choice(HONEST)
        if kind in WRITES:
            status, body = self.host.ask(tenant, sdk(WRITES[kind], b"%d" % number))
            if status == 200:
                self.acknowledged[tenant, kind][number] = int(body)
                return kind
            assert kind == "sql", body
            self.doubtful.add(number)
        elif kind == "leave":
            with self.host.connect() as connection:
                send(connection, tenant, KINDS[kind][1][0])
                assert connection.recv(1)
            return kind
        else:
            asked = draw.choice(KINDS[kind][1])
            status, body = self.host.ask(tenant, asked)
            if (status, body) == self.expected[asked]:
                return kind
            if kind == "infer" and status == 502:  # That guest passes on no message.
                return "lost"
            text, is_failed, _ = body.partition(b"<failed>")
            assert not is_failed or self.expected[asked][1].startswith(text)
        assert EXCUSES.search(body), (kind, status, body)
        return "lost"

    def _kill(self, what, processes):
        """Whether they are in use or not."""
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
                self._count(f"killed {what}")

    def _count(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1

    def stored(self, tenant, kind):
        """The numbers of the writes that are there, and what they added up to."""
        numbers = []
        while page := self._evaluate(tenant, PAGES[kind], numbers[-1] if numbers else -1):
            numbers += page
        return set(numbers), self._evaluate(tenant, TOTALS[kind], 0)

    def _evaluate(self, tenant, source, after):
        status, body = self.host.ask(tenant, sdk(f"after = {after}\nresult = {source}"))
        assert status == 200, body
        return ast.literal_eval(body.decode())


def fill_thread_pool(host):
    """Guest threads are kept for reuse. With more than the traffic needs, any new one is a leak."""
    with ExitStack() as connections:
        waiting = request("/wat/ping", headers={"content-length": 9})
        for tenant in (tenants := [*WEIGHTS] * 50):
            send(connections.enter_context(host.connect()), tenant, waiting)
        eventually(lambda: host.processes()[0].num_threads() > len(tenants))


def descriptors(process):
    """SQLite keeps a closed connection's for the next one. An open one's log still counts."""
    return process.num_fds() - sum(file.path.endswith(".db") for file in process.open_files())


def store_connections(process):
    """Each has its log open. How many are kept idle depends on how requests have overlapped."""
    return sum(file.path.endswith("key_value.db-wal") for file in process.open_files())


def has_clients(host):
    """An app's requests to itself leave connections for reuse, until the server closes them."""
    connections = host.processes()[0].net_connections()
    return any(each.raddr and each.laddr.port == host.port for each in connections)


def resources(host):
    """With every model loaded, and one SQL worker for each app, since the number kept varies."""
    eventually(lambda: not has_clients(host))  # The next outbound request drops the other ends.
    for asked in WARMING:
        assert host.ask("greedy", asked)[0] == 200
    eventually(host.is_idle)
    workers = host.sql_workers()
    assert 0 < len(workers) <= len(WEIGHTS) * IDLE_WORKERS
    for worker in workers:
        worker.kill()
    eventually(lambda: not host.sql_workers())
    for tenant in WEIGHTS:  # The next request finds them dead, and leaves one.
        assert host.ask(tenant, WARMING[0])[0] == 200
    eventually(host.is_idle)
    stores = host.total(store_connections)
    assert len(WEIGHTS) <= stores <= len(WEIGHTS) * (1 + IDLE_CONNECTIONS)
    return {
        "processes": len(host.processes()),
        "threads": host.total(psutil.Process.num_threads),
        "descriptors": host.total(descriptors) - stores,
        "MiB": host.held_mib() - host.wiped_mib(),
    }


@pytest.mark.timeout(600 + REQUESTS // 20)
def test_no_answer_is_wrong_no_write_is_lost_and_nothing_hangs_or_leaks(tmp_path):
    with app_host(tmp_path, is_real=False) as host:
        soak, began, first = Soak(host), time.monotonic(), REQUESTS // 5
        statuses = {kind: {soak.expected[x][0] for x in some} for kind, some in CHECKED.items()}
        assert statuses == {kind: {STATUSES.get(kind, 200)} for kind in CHECKED}
        fill_thread_pool(host)
        soak.run(range(first), kills=False)
        assert not soak.outcomes["lost"]
        before = resources(host)
        soak.run(range(first, REQUESTS), kills=True)
        print(f"\n{REQUESTS} requests in {time.monotonic() - began:.0f} s:", dict(soak.outcomes))

        assert soak.answers() == soak.expected
        kills = [soak.outcomes[f"killed {what} workers"] for what in ("model", "SQL")]
        assert all([*kills, *(soak.outcomes[kind] for kind in KINDS)])
        assert soak.outcomes["lost"] <= CLIENTS * kills[0] + kills[1]
        for (tenant, kind), counts in soak.acknowledged.items():
            numbers, total = soak.stored(tenant, kind)
            assert counts.keys() <= numbers <= counts.keys() | soak.doubtful
            assert (total, len(set(counts.values()))) == (len(numbers), len(counts))

        after = resources(host)
        print("Before:", before, "\nAfter: ", after, "\nWiped MiB:", host.wiped_mib())
        faults = tracebacks(host.server.log())
        assert not faults, "\n".join(faults)
        assert all(after[name] <= before[name] + SLACK.get(name, 0) for name in before)
        # Slots fill up as large guests happen on them, so they are held to their stated limit.
        assert host.wiped_mib() <= MAX_POOLS * SLOTS * RESIDENT_BYTES >> 20
