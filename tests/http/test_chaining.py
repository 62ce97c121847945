"""Components that call each other, in `wasmllm up`."""

import ast
import json

import pytest

from tests.support.http_scripts import evaluate, script, scripted_guest, write_app
from tests.support.server import serve
from wasmllm.http.chaining import MAX_DEPTH


def write_shop(directory):
    grant = 'allowed_outbound_hosts = ["http://*.spin.internal", "http://self"]'
    manifest = write_app(directory, "shop", ["/front/..."], grant)
    text = manifest.read_text().replace(
        "application.name", 'application.version = "1.2"\napplication.name'
    )
    source = f"source = {json.dumps(str(scripted_guest()))}"
    manifest.write_text(
        f'{text}\n[[trigger.http]]\nroute.private = true\ncomponent = "stock"\n'
        f'[component.stock]\n{source}\nallowed_outbound_hosts = ["http://main.spin.internal"]\n'
        f"[component.untriggered]\n{source}\n"
    )
    return manifest


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("chains")
    grant = 'allowed_outbound_hosts = ["http://*.spin.internal"]'
    other = write_app(root / "other", "other", ["/other"], grant)
    with serve(write_shop(root / "shop"), "-f", other, "--log-level=debug") as server:
        yield server


def relay(call, authority, path, headers):
    try:
        return call.fetch(authority, path, headers=[(x, y.encode()) for x, y in headers.items()])
    except call.Err as error:
        return type(error.value).__name__.removeprefix("ErrorCode_")


def describe(call):
    headers = {name: value.decode() for name, value in call.request.headers().entries()}
    del headers["x-script"]
    return call.request.authority(), call.request.path_with_query(), headers


def test_a_private_component_sees_the_request_as_in_spin(server):
    asked = "Stock.spin.internal", "/a/b?c", script(describe)
    status, body = evaluate(server, relay, *asked, path="/front")
    assert status == 200
    assert ast.literal_eval(body.decode()) == (
        "stock.spin.internal",
        "/a/b?c",
        {
            "spin-full-url": "http://stock.spin.internal/a/b?c",
            "spin-client-addr": "0.0.0.0:0",
            "spin-path-info": "/a/b",
            "spin-matched-route": "/...",
            "spin-base-path": "/",
            "spin-raw-component-route": "/...",
            "spin-component-route": "",
        },
    )
    assert "shop/stock: http://stock.spin.internal (private)" in server.log()


@pytest.mark.parametrize(
    "host",
    ["stock.spin.internal", "STOCK.spin.internal:80", f"stock.spin.internal~shop~1~{'0' * 32}"],
)
def test_no_client_reaches_it(server, host):
    assert server.client.get("/", headers={"host": host}).status_code in (400, 404)


@pytest.mark.parametrize(
    ("caller", "name"), [("/other", "stock"), ("/front", "untriggered"), ("/front", "a.stock")]
)
def test_only_the_same_apps_triggered_components_have_names(server, caller, name):
    status, body = evaluate(server, relay, f"{name}.spin.internal", "/", {}, path=caller)
    assert (status, body) == (404, b"The app has no such component with an HTTP trigger.\n")


def test_a_component_needs_the_grant(server):
    def from_stock(host):
        asked = "stock.spin.internal", "/", script(relay, host, "/", {})
        return evaluate(server, relay, *asked, path="/front")[1]

    assert from_stock("main.spin.internal") == b"(200, b\"'hello'\")"
    assert from_stock("stock.spin.internal") == b"'HttpRequestDenied'"
    server.logged('add "http://stock.spin.internal" to its `allowed_outbound_hosts`')


def test_a_loop_is_cut_short_even_through_self(server):
    def recurse(call):
        headers = dict(call.request.headers().entries())
        host = "self.alt" if call.request.authority().endswith("internal") else "main.spin.internal"
        status, body = call.fetch(host, "/front", headers=[("x-script", headers["x-script"])])
        return int(body) + 1 if status == 200 else status * 1000

    assert evaluate(server, recurse, path="/front") == 508_000 + MAX_DEPTH


def test_a_client_that_leaves_stops_the_whole_chain(server):
    def linger(call):
        import time

        _body, output = call.begin()
        call.write(output, b"begun")
        time.sleep(600)

    def forward(call, source):
        headers = [("x-script", source.encode())]
        request = call.outgoing("stock.spin.internal", headers=headers)
        _body, output = call.begin()
        for chunk in call.chunks(call.wait(call.outgoing_handler.handle(request, None))):
            call.write(output, chunk)

    headers = script(forward, script(linger)["x-script"])
    with server.client.stream("GET", "/front", headers=headers) as response:
        assert next(response.iter_raw()) == b"begun"
    server.logged("shop/stock was stopped")


def test_info_names_the_app_that_the_host_name_picks(server):
    info = server.client.get("/.well-known/spin/info")
    assert info.json() == {"name": "shop", "version": "1.2"}
    assert info.headers["content-type"] == "application/json"
    other = server.client.get("/.well-known/spin/info", headers={"host": "other.localhost"})
    assert other.json() == {"name": "other"}
