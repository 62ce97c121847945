"""`--max-instance-reuse-count`."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tests.support import formats
from tests.support.apps import STATE, write_manifest
from tests.support.mock_server import mock_server, reply
from tests.support.python_apps import GRANTS, says, write_model
from tests.support.server import serve
from wasmllm import allocator
from wasmllm.config.tenants import TenantSettings
from wasmllm.ledger import Ledger
from wasmllm.sandbox import Guest
from wasmllm.sandbox.gauge import Gauge

APP = """
from wasmllm_sdk import http, key_value, llm, sqlite

requests, kept = 0, []

@http.handler
def handle(request):
    global requests
    requests += 1
    match request.path:
        case "/everything":
            print("x" * 600, end="")
            with sqlite.open() as database:
                database.execute("CREATE TABLE IF NOT EXISTS rows (a)")
                database.execute("INSERT INTO rows VALUES (?)", [open("/words").read()])
            key_value.open().increment("count")
            assert http.fetch(request.text(), body="a").text() == "fetched"
            assert llm.chat("chat", "Hello").text == "Hi"
        case "/keep-a-lock":
            kept.append(database := sqlite.open())
            database.execute("BEGIN IMMEDIATE")
        case "/exit":
            import os; os._exit(0)
        case "/trap":
            import os; os.abort()
    return http.Response(str(requests))
"""


@pytest.fixture(scope="module")
def site():
    with mock_server(reply(b"fetched")) as mock:
        yield mock


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The app is a draft, which saves a build."""
    folder = tmp_path_factory.mktemp("reuse")
    (folder / "app.py").write_text(APP)
    (folder / "words").write_text("words")
    grants = f"{GRANTS}files = ['words']\nbuild.command = 'wasmllm build app.py'"
    with mock_server(says("Hi")) as model:
        write_model(folder, model)
        with (folder / "wasmllm.toml").open("a") as config:
            config.write("\n[limits]\nlog_kib = 1")
        manifest = write_manifest(folder / "spin.toml", grants, source='"app.wasm"')
        with serve(
            manifest, "--watch", "--max-instance-reuse-count=3", "--log-level=debug"
        ) as opened:
            yield opened


@pytest.fixture
def ask(server):
    """Gives how many requests the instance has answered, on a version with none yet."""
    server.reload()

    def ask(path="/", body=""):
        response = server.client.post(path, content=body)
        time.sleep(0.5)  # A response can end before its guest does.
        return int(response.text) if response.is_success else response.status_code

    return ask


def test_an_instance_answers_that_many_each_with_its_own_limits(server, ask, site):
    assert [ask("/everything", site.url) for _ in range(4)] == [1, 2, 3, 1], server.log()
    assert server.log().count("x" * 600) == 4


def test_the_time_and_a_cancelling_do_not_carry_over():
    guest = Guest("app", timeout=100)
    guest.requests_left, guest.deadline = 1, 0
    guest.end_request()
    guest.cancel("the last client left")
    guest.renew()
    guest.check()
    assert 0 < guest.remaining() <= 100


@pytest.mark.parametrize(("mib", "waits"), [(1, True), (3, False)])
def test_one_that_waits_is_charged_what_it_has_grown_to(mib, waits):
    guest = Guest("app", ledger=Ledger("app", TenantSettings(), memory_mib=2))
    guest.requests_left, guest.gauge = 1, Gauge(guest.ledger.memory, lambda: mib << 20)
    guest.end_request()
    assert (guest.is_waiting, guest.ledger.memory.held) == (waits, waits << 20)


@pytest.mark.parametrize("requests_left", [0, 1])
@pytest.mark.parametrize(("mib", "times"), [(1, 0), (64, 1)])
def test_much_memory_goes_back_to_the_system_with_its_request(
    monkeypatch, requests_left, mib, times
):
    monkeypatch.setattr(allocator, "return_free_memory", give_back := Mock())
    guest = Guest("app")
    guest.requests_left = requests_left
    guest.charge(mib << 20).close()
    for end in (guest.end_request, guest.close):
        end()
        assert give_back.call_count == times


@pytest.mark.parametrize(("path", "answer"), [("/keep-a-lock", 2), ("/exit", 500), ("/trap", 500)])
def test_one_that_holds_something_or_has_failed_is_freed(ask, site, path, answer):
    assert [ask(), ask(path), ask("/everything", site.url)] == [1, answer, 1]


def test_a_reload_starts_afresh(server, ask):
    assert ask() == 1
    server.reload()
    assert ask() == 1


def test_instances_that_wait_leave_the_app_room_for_another(tmp_path):
    """Its memory holds one instance, and not two."""
    (tmp_path / "wasmllm.toml").write_text("limits.app_memory_mib = 5")
    sources = dict.fromkeys(["one", "two"], formats.built("inbound-module"))
    manifest = formats.write_app(tmp_path / "spin.toml", sources, "")
    with serve(manifest, "--max-instance-reuse-count=5") as server:
        for name in sources:
            assert server.client.post(f"/{name}/echo", content="hi").text == "hi"
            time.sleep(0.5)  # A response can end before its guest does.


def test_every_format_answers_its_own_client(tmp_path):
    def converse(name):
        for number in range(8):
            body = f"{name} {number}" * number
            assert server.client.post(f"/{name}/echo", content=body).text == body
            assert server.client.post(f"/{name}/remember", content="a").text in ("a", "nothing")

    sources = {name: formats.built(name) for name in formats.FORMATS}
    manifest = formats.write_app(tmp_path / "spin.toml", sources, STATE)
    with serve(manifest, "--max-instance-reuse-count=5") as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(converse, [name for name in sources for _ in range(2)]))
        assert "error" not in server.log()
