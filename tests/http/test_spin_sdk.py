"""WASI 0.3 and Spin's async interfaces, as a guest on Spin's own SDK uses them."""

import random
import sys
from pathlib import Path

import pytest

from tests.support.apps import STATE, write_manifest
from tests.support.scripts import write_config
from tests.support.server import serve
from tests.support.spin_toolchains import spin_5_component
from tests.support.tiny_models import tiny_model
from tests.support.upstream import upstream

LARGE = random.Random(0).randbytes(3_000_001)


@pytest.fixture(scope="module")
def site():
    pages = {"/a": (200, {}, b"one"), "/b": (200, {}, b"two"), "/proxy": (201, {}, LARGE)}
    with upstream(pages) as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("spin-5")
    (folder / "page.txt").write_text("a page")
    grants = f"""{STATE}ai_models = ["granted"]
        allowed_outbound_hosts = ["{site.url}", "http://self"]
        files = ["page.txt"]
        variables.upstream = "{site.url.removeprefix("http://")}" """
    manifest = write_manifest(folder / "spin.toml", grants, source=spin_5_component())
    config = write_config(folder, {"granted": tiny_model()})
    with serve(manifest, "--runtime-config-file", config, "--log-level=debug") as opened:
        yield opened


@pytest.fixture
def ask(server):
    def ask(name, argument=""):
        response = server.client.post(f"/{name}", content=argument)
        assert response.status_code == 200, server.log()[-2000:]
        return response.json()

    return ask


def test_it_infers_and_keeps_state_within_its_grants(ask, site):
    assert [ask("infer", "granted"), ask("infer", "other")] == [4, "Error_InvalidInput"]
    assert [ask("remember", "default") for _ in range(2)] == [["key 0"], ["key 0", "key 1"]]
    assert ask("remember", "other") == "Error_AccessDenied"
    assert ask("variable", "upstream") in site.url
    assert ask("variable", "other") == "Error_Undefined"


def test_rows_come_as_a_stream(ask):
    counting = "with n(i) as (select 0 union all select i + 1 from n where i < 999) select i from n"
    assert ask("query", counting) == list(range(1000))
    assert ask("query", "select 1 where 0") == []
    assert ask("query", "select from") == "Error_Io"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the peak")
def test_a_large_value_costs_the_host_a_few_copies(server, ask):
    process = Path(f"/proc/{server.process.pid}")

    def peak_mib():
        return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) >> 10

    (process / "clear_refs").write_text("5")  # The peak starts again from what is resident.
    before = peak_mib()
    assert ask("query", "select zeroblob(16000000)") == [16_000_000]
    assert peak_mib() - before < 128


def test_timers_and_requests_run_side_by_side(ask, site):
    assert ask("race") == [1, 1000]
    assert ask("post", f"{site.url}/a {site.url}/b /itself") == ["one", "two", "hello"]
    assert [body for _, path, _, body in site.requests if path in ("/a", "/b")] == [b"sent"] * 2
    assert ask("post", site.url.replace("127.0.0.1", "localhost")) == "ErrorCode_HttpRequestDenied"


def test_mounted_files_are_read_through_streams(ask):
    assert ask("read", "page.txt") == [" page", ["page.txt"]]
    assert ask("read", "../spin.toml") == "ErrorCode_NotPermitted"


def test_bodies_stream_through_the_guest_or_past_it(server, site):
    assert server.client.post("/upload", content=LARGE).text == str(len(LARGE))
    assert server.client.post("/download", content=str(1 << 21)).content == bytes(1 << 21)
    assert server.client.post("/echo", content=LARGE).content == LARGE
    proxied = server.client.post("/proxy", content=LARGE[::-1])
    assert (proxied.status_code, proxied.content) == (201, LARGE)
    assert site.requests[-1][3] == LARGE[::-1]


def test_a_client_that_leaves_stops_it(server):
    with server.client.stream("GET", "/tick") as response:
        assert next(response.iter_lines()) == "tick"
    server.logged("app/main was stopped: the client left")
