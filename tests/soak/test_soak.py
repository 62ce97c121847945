"""Mixed traffic from two tenants while workers are killed. `make soak` runs the long form."""

import json
import os
import random
import re
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.engines import worker_processes
from tests.support.guests import built
from tests.support.server import eventually, serve
from tests.support.tiny_models import tiny_model

REQUESTS, KILLS = (5000, 10) if os.environ.get("WASMLLM_LONG_SOAK") else (600, 2)
CLIENTS = 64
TENANTS = ("shop", "blog")
STORY = "The ferry left the harbour at seven, and the town behind it was still asleep. "

GOOD = [
    *(
        {"do": "generate", "model": "llama", "prompt": STORY * n, "seed": n, "max_tokens": 8 * n}
        for n in range(1, 7)
    ),
    {"do": "generate", "model": "llama", "prompt": "歪", "seed": 0, "regex": "[a-z]{12}"},
    {"do": "explore", "model": "llama", "prompt": STORY},
    *({"do": "embed", "model": "bert", "texts": [STORY[:n], STORY * 2]} for n in (5, 50)),
]
BAD = [
    ({"do": "generate", "model": "llama", "prompt": STORY * 99}, "TooLongError"),
    ({"do": "generate", "model": "llama", "prompt": "a", "top_p": 7}, "InvalidInputError"),
    ({"do": "generate", "model": "llama", "prompt": "a", "regex": "("}, "InvalidInputError"),
    ({"do": "generate", "model": "secret", "prompt": "a"}, "DeniedError"),
    ({"do": "embed", "model": "llama", "texts": ["a"]}, "UnsupportedError"),
]
LONG = {"do": "generate", "model": "llama", "prompt": STORY, "seed": 1, "max_tokens": 400}
TRAP = {"do": "trap", "model": "llama", "prompt": STORY}


@pytest.fixture
def server(tmp_path):
    for tenant in TENANTS:
        (tmp_path / f"{tenant}.toml").write_text(f"""
            spin_manifest_version = 2
            application.name = "{tenant}"
            trigger.http = [{{ route = "/{tenant}", component = "main" }}]
            component.main.source = '{built("tests/soak/guest/app.py", "http")}'
            component.main.ai_models = ["llama", "bert"]
        """)
    # A KV cache this small is always full, so requests wait and are pre-empted throughout.
    (tmp_path / "config.toml").write_text(f"""
        models.llama = {{ path = '{tiny_model("llama")}', kv_cache_mib = 1 }}
        models.bert.path = '{tiny_model("bert")}'
        tenants.shop = {{ weight = 2, max_concurrent_requests = {CLIENTS} }}
    """)
    flags = ["-f", tmp_path / "blog.toml", "--runtime-config-file", tmp_path / "config.toml"]
    with serve(tmp_path / "shop.toml", *flags) as server:
        yield server


def ask(client, tenant, call):
    """The text, and the last line of the answer."""
    response = client.post(f"/{tenant}", json=call)
    assert response.status_code == 200, response.text
    *pieces, last = map(json.loads, response.text.splitlines())
    return "".join(piece["text"] for piece in pieces), last


def one_request(client, draw, expected):
    """Makes a request, checks its answer, and says how it went."""
    tenant, kind = draw.choice(TENANTS), draw.random()
    if kind < 0.10:
        with client.stream("POST", f"/{tenant}", json=LONG) as response:
            next(response.iter_lines())
        return "left"
    if kind < 0.13:
        try:
            response = client.post(f"/{tenant}", json=TRAP)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            return "trapped"
        if response.status_code == 500:
            return "trapped"
        last = json.loads(response.text)
    elif kind < 0.16:
        assert client.post(f"/{tenant}", content=b"{\xff").status_code == 400
        return "refused"
    elif kind < 0.28:
        call, error = draw.choice(BAD)
        _, last = ask(client, tenant, call)
        if last.get("error") == error:
            return "refused"
    else:
        index = draw.randrange(len(GOOD))
        text, last = ask(client, tenant, GOOD[index])
        if last == {"done": True}:
            assert text == expected[index]
            return "answered"
        assert expected[index].startswith(text)
    assert re.fullmatch(r"the worker of `\w+` was killed by signal 9; try again", last["message"])
    return "lost its worker"


def traffic(server, expected, seeds, kills=0):
    outcomes, lock = Counter(), threading.Lock()
    kill_at = {seeds[len(seeds) * n // (kills + 1)] for n in range(1, kills + 1)}

    def client(seed):
        draw = random.Random(seed)
        if seed in kill_at:
            draw.choice(eventually(lambda: worker_processes(server.process.pid))).kill()
        # Each with a connection of its own, so that none is left open when the counting is done.
        with httpx.Client(base_url=server.url, timeout=120, verify=False, trust_env=False) as own:
            outcome = one_request(own, draw, expected)
        with lock:
            outcomes[outcome] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, seeds))
    return outcomes


def fill_thread_pool(server):
    """Guest threads are kept for reuse. With more than the traffic needs, any new one is a leak."""
    url, host = httpx.URL(server.url), psutil.Process(server.process.pid)
    with ExitStack() as connections:
        for tenant in TENANTS * CLIENTS:
            connection = connections.enter_context(socket.create_connection((url.host, url.port)))
            head = f"POST /{tenant} HTTP/1.1\r\nhost: soak\r\ncontent-length: 9\r\n\r\n"
            connection.sendall(head.encode())
        eventually(lambda: host.num_threads() > len(TENANTS) * CLIENTS)


def resources(server):
    host, workers = psutil.Process(server.process.pid), worker_processes(server.process.pid)
    return {
        "workers": len(workers),
        "host threads": host.num_threads(),
        "host descriptors": host.num_fds(),
        "host MiB": host.memory_info().rss >> 20,
        "worker descriptors": sum(worker.num_fds() for worker in workers),
        "worker MiB": sum(worker.memory_info().rss for worker in workers) >> 20,
    }


def test_every_request_gets_its_answer_or_a_clear_error_and_nothing_leaks(server):
    def answers():
        results = [ask(server.client, "shop", call) for call in GOOD]
        assert all(text and last == {"done": True} for text, last in results)
        return [text for text, _ in results]

    expected = answers()
    fill_thread_pool(server)
    traffic(server, expected, range(REQUESTS // 5))
    answers()
    before = resources(server)

    outcomes = traffic(server, expected, range(REQUESTS, 2 * REQUESTS), KILLS)
    assert answers() == expected
    assert outcomes.keys() >= {"answered", "refused", "left", "trapped"}
    assert outcomes["answered"] > REQUESTS // 2
    assert server.log().count("was killed by signal 9") >= KILLS

    # Sockets close a moment after their clients, and a few threads start only when first needed.
    eventually(lambda: resources(server)["host descriptors"] <= before["host descriptors"])
    after, slack = resources(server), {"host threads": 8, "host MiB": 30, "worker MiB": 30}
    print(outcomes, before, after, sep="\n")
    assert all(after[name] <= before[name] + slack.get(name, 0) for name in before)
