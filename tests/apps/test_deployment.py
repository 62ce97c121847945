"""What a manifest grants, as a real guest sees it, and the SDK's side of HTTP."""

import json
import os
from contextlib import suppress

import httpx
import pytest

from tests.support.apps import app_guest, write_manifest
from tests.support.http_scripts import evaluate, script, write_limits
from tests.support.server import serve
from tests.support.tiny_models import tiny_model
from tests.support.upstream import upstream

GRANTS = """
ai_models = ["tiny"]
files = [{ source = "public", destination = "/public" }, "prompt.txt"]
environment = { MODE = "manifest", KEPT = "kept" }
variables = { greeting = "{{ word }}, world" }
allowed_outbound_hosts = ["{{ site }}", "http://self"]
[[trigger.http]]
route = "/users/:user_id"
component = "main"
[[trigger.http]]
route = "/own"
static_response.body = "own route"
"""
VARIABLES = "variables = { word.required = true, site.required = true }"


@pytest.fixture(scope="module")
def closed():
    with upstream({}) as opened:
        yield opened


@pytest.fixture(scope="module")
def site(closed):
    pages = {
        "/page?q=%C3%A9": (201, {"x-kind": "page"}, b'{"a": 1}'),
        "/away": (302, {"location": closed.url}, b""),
        "/cut": (200, {"content-length": 9}, b"half"),
    }
    with upstream(pages) as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    root, guest = tmp_path_factory.mktemp("apps"), app_guest()
    main = write_manifest(root / "a/spin.toml", GRANTS, top=VARIABLES, source=guest)
    other = write_manifest(
        root / "b/spin.toml",
        'variables.word = "{{ word }}"',
        name="other",
        route="/other",
        top='variables.word.default = "its own"',
        source=guest,
    )
    (root / "a/public").mkdir()
    (root / "a/public/index.html").write_text("<p>é")
    (root / "a/public/link").symlink_to("../.env")
    (root / "a/prompt.txt").write_text("prompt")
    (root / "a/.env").write_text("SPIN_VARIABLE_WORD=hush")
    config = write_limits(root, f"models.tiny.path = {json.dumps(str(tiny_model()))}")
    flags = "-f", other, "--variable", f"site={site.url}", "-e", "MODE=flag", *config
    with serve(main, *flags, cwd=root / "a", env={**os.environ, "HOSTS_OWN": "1"}) as opened:
        yield opened


def test_start_up_prints_routes_and_models_but_no_value(server):
    assert f"Models:\n  tiny: {tiny_model()} (" in server.log()
    assert f"  other/main: {server.url}/other\n" in server.log()
    assert "hush" not in server.log()


def test_a_component_has_only_its_own_variables(server):
    def read(call):
        listed = dict(call.wasi_config.get_all())
        for name, value in listed.items():
            assert call.variables.get(name) == call.config.get_config(name) == value
            assert call.wasi_config.get(name) == value
        failures = [call.failure(call.config.get_config, name) for name in ("site", "Site")]
        return (
            listed,
            call.wasi_config.get("site"),
            failures,
            call.failure(call.variables.get, "site"),
        )

    listed, undeclared, failures, message = evaluate(server, read)
    assert (listed, undeclared) == ({"greeting": "hush, world"}, None)
    assert failures == ["Provider", "InvalidKey"]
    assert message.startswith("VariableError: there is no variable 'site'")
    # The host runs in the first app's folder, whose .env has this variable too.
    assert evaluate(server, read, path="/other")[0] == {"word": "its own"}


def test_a_component_has_only_its_own_files_models_and_environment(server):
    def look(call):
        files = sorted(f"{top}/{name}" for top, _, names in call.os.walk("/") for name in names)
        denial = call.failure(call.llm.infer, "tiny", "a", max_tokens=1)
        return files, denial and denial.split(":")[0], dict(call.os.environ)

    files, denial, environment = evaluate(server, look)
    assert (files, denial) == (["//prompt.txt", "/public/index.html"], None)
    assert environment == {"MODE": "flag", "KEPT": "kept"}
    assert evaluate(server, look, path="/other") == ([], "DeniedError", {"MODE": "flag"})


def test_fetch(server, site):
    def ask(call, url):
        response = call.http.fetch(f"{url}/page?q=é", json=[1], headers={"X-Sent": "yes"})
        seen = [response.status, response.headers["X-Kind"], response.json()]
        cut = call.failure(call.http.fetch(f"{url}/cut").text).split(":")[0]
        return [*seen, call.http.fetch("/own").text(), cut]

    assert evaluate(server, ask, site.url) == [201, "page", {"a": 1}, "own route", "FetchError"]
    method, _, headers, body = site.requests[-2]
    assert (method, body, headers["x-sent"]) == ("POST", b"[1]", "yes")
    assert headers["content-type"] == "application/json"


def spins_request(call, url):
    types = call.spin_http_types
    request = types.Request(types.Method.PUT, url, [("x-sent", "é")], [], b"body")
    try:
        response = call.spin_http.send_request(request)
    except call.Err as error:
        return error.value.name
    return response.status, dict(response.headers).get("x-kind"), response.body


def test_spins_own_outbound_interface(server, site):
    assert evaluate(server, spins_request, f"{site.url}/page?q=%C3%A9") == (
        201,
        "page",
        b'{"a": 1}',
    )
    assert site.requests[-1][::3] == ("PUT", b"body")
    assert evaluate(server, spins_request, "/own")[2] == b"own route"
    assert evaluate(server, spins_request, f"{site.url}/cut") == "REQUEST_ERROR"
    assert evaluate(server, spins_request, site.url.replace("http", "ftp")) == "INVALID_URL"


def test_no_request_reaches_a_host_that_was_not_granted(server, site, closed):
    def fetch(call, url):
        return call.failure(call.http.fetch, url)

    for path, url in (("/", closed.url), ("/other", site.url), ("/other", "/own")):
        assert "`allowed_outbound_hosts`" in evaluate(server, fetch, url, path=path)
        assert evaluate(server, spins_request, url, path=path) == "DESTINATION_NOT_ALLOWED"
    assert evaluate(server, spins_request, f"{site.url}/away")[0] == 302
    assert not closed.requests


def test_a_handler_sees_the_request(server):
    def echo(call):
        request = call.request
        parts = request.method, request.url, request.path, request.query, request.parameters
        return *parts, request.headers.get_all("X-Twice"), request.form()

    path, twice = "/users/a%20b?q=%C3%A9&e=", [("x-twice", "1"), ("x-twice", "2")]
    seen = evaluate(server, echo, method="PURGE", path=path, headers=twice, data={"f": "é &"})
    assert seen[:3] == ("PURGE", server.url + path, "/users/a b")
    assert seen[3:] == ({"q": "é", "e": ""}, {"user_id": "a b"}, ["1", "2"], {"f": "é &"})


def test_large_bodies_stream_through(server):
    def echo(call):
        return call.http.Response(call.request.chunks(), headers={"content-type": "a/b"})

    body = bytes(range(256)) * 2000
    assert server.client.post("/", headers=script(echo), content=body).content == body


def test_files_stay_in_their_folder(server):
    def file(call, path):
        return call.http.FileResponse("/public", path)

    page = server.client.get("/", headers=script(file, "/"))
    assert (page.text, page.headers["content-type"]) == ("<p>é", "text/html; charset=utf-8")
    for path in ("/../prompt.txt", "//prompt.txt", "/link", "/\0", "/a" * 3000):
        assert server.client.get("/", headers=script(file, path)).status_code == 404


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [
        ("call.http.HttpError(418, '<b>')", 418, "<b>"),
        ("call.llm.QuotaError('spent', 1.5)", 429, "spent"),
        ("call.llm.DeniedError('detail')", 500, "The app failed"),
        ("KeyError('detail')", 500, "The app failed"),
    ],
)
def test_an_error_before_the_first_piece_becomes_a_status(server, error, status, text):
    def fail(call, error):
        def pieces():
            yield ""
            raise eval(error, {"call": call})

        return call.http.Response(pieces(), headers={"content-type": "text/html"})

    response = server.client.get("/", headers=script(fail, error))
    assert (response.status_code, response.text[: len(text)]) == (status, text)
    assert response.headers["content-type"].startswith("text/plain")
    assert response.headers.get("retry-after") == ("2" if status == 429 else None)


def test_an_error_in_mid_stream_cuts_it(server):
    def fail(call):
        return call.http.EventResponse(1 // number for number in (1, 0))

    # If the guest fails before the head has left, the host can still answer with a 500.
    with suppress(httpx.RemoteProtocolError):
        assert server.client.get("/", headers=script(fail)).status_code == 500
    assert server.logged(r"\[app/main\] ZeroDivisionError")
