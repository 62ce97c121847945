"""Flask and Starlette, each with its own requirements, in real guests.

Each inner function runs in the guest, so it sees nothing but its arguments.
"""

import gzip
import json
import socket
import threading
from contextlib import ExitStack

import pytest

from tests.support.apps import write_manifest
from tests.support.guests import ROOT, built
from tests.support.mock_server import mock_server, reply, stall, stream
from tests.support.python_apps import GRANTS, held, in_two_halves, run_in, says, write_model
from tests.support.server import eventually, serve
from tests.support.upstream import upstream

GUESTS = ROOT / "tests/sdk/guests"
DENIED = "http://localhost:1/"
"""Not granted, so nothing is sent."""
PAGES = {
    "/moved": (302, {"location": "/zipped", "set-cookie": "seen=1"}, b""),
    "/zipped": (200, {"content-encoding": "gzip"}, gzip.compress("héllo".encode())),
    "/plain": (200, {}, b"plain"),
}


@pytest.fixture(scope="module")
def mocked_model():
    with mock_server() as mock:
        yield mock


@pytest.fixture
def model(mocked_model):
    mocked_model.received.clear()
    mocked_model.hung_up.clear()
    return mocked_model


def served(name, mounted, factory, model):
    write_model(folder := factory.mktemp(name), model)
    source = json.dumps(str(GUESTS / name / mounted))
    grants = f'{GRANTS}files = [{{ source = {source}, destination = "/{mounted}" }}]'
    component = built(GUESTS / name / "app.py")
    return serve(write_manifest(folder / "spin.toml", grants, source=component))


@pytest.fixture(scope="module")
def flask(tmp_path_factory, mocked_model):
    with served("flask_app", "templates", tmp_path_factory, mocked_model) as server:
        yield server


@pytest.fixture(scope="module")
def starlette(tmp_path_factory, mocked_model):
    with served("starlette_app", "static", tmp_path_factory, mocked_model) as server:
        yield server


@pytest.fixture(params=["flask", "starlette"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}/"


def test_an_app_calls_an_api_and_streams_a_chat(either, model):
    gate, answer = in_two_halves("Grey", " and wet")
    model.script[:] = [answer]
    with (
        mock_server(reply({"sky": "rain"})) as api,
        either.client.stream("POST", "/chat", json={"api": api.url}) as response,
    ):
        pieces = response.iter_text()
        assert next(pieces) == "Grey"
        gate.set()
        assert "".join(pieces) == " and wet"
    assert api.received[0].body == {"city": "Oslo"}
    assert model.received[0].body["messages"][0]["content"] == "Describe rain"


def test_work_goes_on_after_the_response(either):
    def stored():
        from wasmllm_sdk import key_value

        return [key_value.open().get(key) for key in key_value.open().keys()]  # noqa: SIM118

    gate = threading.Event()
    with mock_server(held(gate, reply(b"done"))) as api:
        assert either.client.get("/later", params={"api": api.url}).text == "accepted"
        gate.set()
        eventually(lambda: run_in(either, stored) == [b"done"])


def test_a_traceback_shows_source_lines(either):
    assert either.client.get("/divide").status_code == 500
    either.logged(r"return (dividend / divisor|1 / 0)")


def test_flask_has_its_templates_sessions_and_uploads(flask):
    assert flask.client.get("/hello/%3Cb%3Eé").text == "<p>Hello, &lt;b&gt;é</p>"
    assert flask.client.get("/hello/again").cookies["visits"] == "2"
    head = flask.client.head("/hello/x")
    assert (head.content, head.headers["content-length"]) == (b"", "15")
    assert flask.client.post("/upload", files={"a": bytes(200_000)}).json() == {"a": 200_000}
    assert "not complete" not in flask.log()


def test_starlette_has_its_middleware_plain_functions_and_static_files(starlette):
    response = starlette.client.get("/hello/é?a=1")
    assert response.json()["name"] == "é"
    assert response.json()["url"].startswith(starlette.url)
    assert response.headers["x-stamp"] == "middleware"
    page = starlette.client.get("/static/page.txt")
    assert page.text == "A mounted page.\n"
    known = {"if-none-match": page.headers["etag"]}
    assert starlette.client.get("/static/page.txt", headers=known).status_code == 304


def test_the_standard_library_can_be_imported_anywhere(flask):
    def use():
        import concurrent.futures
        import csv
        import datetime
        import importlib.metadata
        import sys
        import zoneinfo

        import jinja2

        try:
            jinja2.Template("{{ 1 / 0 }}").render()
        except Exception as error:
            template_error = type(error).__name__
        day = datetime.datetime.strptime("1 July 2024", "%d %B %Y")
        return [
            sys.version_info[:2],
            day.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).isoformat(),
            b"\x80".decode("cp1252"),
            next(csv.reader(['a,"b,c"'])),
            list(concurrent.futures.ThreadPoolExecutor().map(abs, [-1, -2])),
            importlib.metadata.version("flask"),
            template_error,
        ]

    assert run_in(flask, use) == [
        *[(3, 14), "2024-07-01T00:00:00+02:00", "€", ["a", "b,c"], [1, 2]],
        *["3.1.3", "ZeroDivisionError"],
    ]


def test_an_app_has_only_its_source_its_mounts_and_its_own_requirements(flask):
    def look():
        import importlib.util
        import pathlib
        import sys

        folder = pathlib.Path(sys.modules["app"].__file__).parent
        files = sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file())
        return files, sys.modules["app"].READ_AT_BUILD, importlib.util.find_spec("httpx")

    files = ["app.py", "templates/hello.html", "tools.py"]
    assert run_in(flask, look) == (files, "Never mounted.\n", None)


def test_a_site_at_the_root_does_not_give_away_the_apps_source(flask):
    def ask(places):
        from wasmllm_sdk import http

        def status(directory, path):
            try:
                return http.FileResponse(directory, path).status
            except http.HttpError as error:
                return error.status

        return [status(*place) for place in places]

    mounted = [("/", "templates/hello.html"), ("/0/templates", "hello.html")]
    carried = [("/", "/0/app.py"), (".", "0/app.py"), ("/", "python/os.py")]
    assert run_in(flask, ask, mounted + carried) == [200, 200, 404, 404, 404]


def test_a_request_through_a_tunnel_goes_to_its_server_and_not_to_the_proxy(flask):
    def ask(proxy, server):
        import http.client

        connection = http.client.HTTPConnection(proxy.removeprefix("http://"))
        connection.set_tunnel(server.removeprefix("http://"))
        connection.request("GET", "/plain")
        return connection.getresponse().read()

    with upstream({}) as proxy, upstream(PAGES) as api:
        assert (run_in(flask, ask, proxy.url, api.url), proxy.requests) == (b"plain", [])


def test_a_socket_is_refused_with_an_exception(flask):
    def attempt():
        import socket

        said = []
        for call in (lambda: socket.getaddrinfo("localhost", 80), socket.socket):
            try:
                call()
            except OSError as error:
                said.append(str(error))
        return said

    said = run_in(flask, attempt)
    assert ["has no sockets" in each for each in said] == [True, True]


def test_requests_and_urllib_do_their_own_work_over_the_hosts_connections(flask):
    def ask(url):
        import urllib.request

        import requests

        with requests.Session() as session:
            moved = session.get(f"{url}/moved")
            missing = session.put(f"{url}/missing", data=b"x" * 100_000)
        with urllib.request.urlopen(f"{url}/plain", b"form") as opened:
            return moved.content.decode(), missing.status_code, opened.read()

    with upstream(PAGES) as api:
        assert run_in(flask, ask, api.url) == ("héllo", 404, b"plain")
    _, followed, put, posted = api.requests
    assert (followed[2]["cookie"], len(put[3]), posted[3]) == ("seen=1", 100_000, b"form")


def test_requests_and_urllib_fail_with_their_own_exceptions(flask, closed_port):
    def ask(urls):
        import urllib.request

        import requests

        def outcome(call, url, timeout):
            try:
                call(url, timeout)
            except Exception as error:
                return type(error).__name__, "allowed_outbound_hosts" in str(error)

        calls = (
            lambda url, timeout: requests.post(url, data=b"a", timeout=timeout),
            lambda url, timeout: urllib.request.urlopen(url, b"a", timeout).read(),
        )
        return [[outcome(call, *each) for call in calls] for each in urls]

    with mock_server(stall) as silent, mock_server(stream(b"a", then="cut")) as cutting:
        urls = [(DENIED, 60), (DENIED.replace("http", "https"), 60), (closed_port, 60)]
        *denied, closed, late, cut = run_in(flask, ask, [*urls, (silent.url, 1), (cutting.url, 60)])
    assert denied == [[("ConnectionError", True), ("URLError", True)]] * 2
    assert closed == [("ConnectionError", False), ("URLError", False)]
    assert late == [("ReadTimeout", False)] * 2
    assert cut == [("ChunkedEncodingError", False), ("FetchError", False)]


def test_requests_reads_a_stream_as_it_comes_and_hangs_up(flask):
    def first_line(url):
        import requests

        with requests.post(url, data=b"a", stream=True) as response:
            return next(response.iter_lines())

    with mock_server(stream(b"first\n", then="stall")) as api:
        assert run_in(flask, first_line, api.url) == b"first"
        assert api.hung_up.wait(60)


def test_httpx_follows_decodes_and_fails_as_it_does_elsewhere(starlette, closed_port):
    async def ask(url, failing):
        import httpx

        outcomes = [httpx.get(f"{url}/moved", follow_redirects=True).text]
        async with httpx.AsyncClient() as client:
            for each, timeout in failing:
                try:
                    await client.post(each, content=b"a", timeout=timeout)
                except httpx.TransportError as error:
                    outcomes.append(type(error).__name__)
        return outcomes

    with ExitStack() as stack:
        api = stack.enter_context(upstream(PAGES))
        acts = [(stall, 1), (stream(b"a", then="stall"), 1), (stream(b"a", then="cut"), 60)]
        failing = [(stack.enter_context(mock_server(act)).url, time) for act, time in acts]
        outcomes = run_in(starlette, ask, api.url, [(DENIED, 60), (closed_port, 60), *failing])
    assert outcomes == ["héllo", *["ConnectError"] * 2, *["ReadTimeout"] * 2, "ReadError"]


def test_model_calls_and_requests_run_at_once(starlette, model):
    async def gather(url):
        import asyncio

        import httpx

        from wasmllm_sdk import llm

        async def ask(text):
            return (await llm.stream_chat("chat", text)).text

        async def post():
            async with httpx.AsyncClient(timeout=None) as client:
                return (await client.post(url, content=b"a")).text

        return await asyncio.gather(ask("a"), post(), ask("b"), post())

    all_four = threading.Barrier(4)
    model.script[:] = [held(all_four, says("An", " answer"))]
    with mock_server(held(all_four, reply(b"posted"))) as api:
        assert run_in(starlette, gather, api.url) == ["An answer", "posted"] * 2


def test_a_silent_model_holds_up_no_timer(starlette, model):
    async def wait():
        import asyncio

        from wasmllm_sdk import llm

        streams = llm.stream_chat("chat", "a"), llm.stream_chat("chat", "b", timeout=1)
        waits = asyncio.wait_for(streams[0], 1), streams[1]
        outcomes = await asyncio.gather(*waits, return_exceptions=True)
        return [type(each).__name__ for each in outcomes], streams[0].finish_reason.value

    model.script[:] = [stream(then="stall")]
    assert run_in(starlette, wait) == (["TimeoutError", "TimedOutError"], "cancelled")
