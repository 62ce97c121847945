"""One app in every format that a guest can have, behind one real host."""

import json
import random
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support import formats, wat
from tests.support.apps import wasmllm, write_manifest
from tests.support.scripts import write_config
from tests.support.server import eventually, serve
from tests.support.tiny_models import tiny_model
from tests.support.upstream import upstream
from wasmllm.sandbox import wit

GRANTS = """ai_models = ["granted"]
key_value_stores = ["default"]
environment = { GREETING = "grüß", HTTP_X_SET = "by the operator" }
files = [{ source = "public", destination = "/" }]"""
INVALID_INPUT = ACCESS_DENIED = "2"
"""The cases with which Spin denies a model and a store."""
NOT_ALLOWED = "1"

every_format = pytest.mark.parametrize("name", formats.FORMATS)


def host(folder, limits, hosts=()):
    (folder / "public/deep").mkdir(parents=True)
    (folder / "public/deep/é.txt").write_text("-" * 100_000 + "end")
    (folder / "secret").write_text("not mounted")
    sources = {name: formats.built(name) for name in formats.FORMATS}
    models = {"granted": tiny_model(), "other": tiny_model()}
    config = write_config(folder, models, f"[limits]\n{limits}")
    grants = f"{GRANTS}\nallowed_outbound_hosts = {list(hosts)}"
    manifest = formats.write_app(folder / "spin.toml", sources, grants)
    return serve(manifest, "--runtime-config-file", config, "--log-level=debug")


def fails(server, path, body=b""):
    """With a status, or by being cut if the response had begun."""
    try:
        return server.client.post(path, content=body).status_code == 500
    except httpx.RemoteProtocolError:
        return True


@pytest.fixture(scope="module")
def site():
    with upstream({"/": (200, {}, b"a page")}) as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    limits = "instance_memory_mib = 32\nmax_handles = 64"
    with host(tmp_path_factory.mktemp("formats"), limits, [site.url]) as opened:
        yield opened


@pytest.fixture
def ask(server):
    def ask(path, body=b"", **options):
        response = server.client.post(path, content=body, **options)
        assert response.status_code == 200, server.log()[-2000:]
        return response.text

    return ask


@every_format
def test_a_body_crosses_both_ways(server, name):
    for size in (0, 1, 3_000_001):
        body = random.Random(size).randbytes(size)
        assert server.client.post(f"/{name}/echo", content=body).content == body


def test_every_format_gets_the_same_answer_from_a_model(ask):
    [answer] = {ask(f"/{name}/infer", "Once upon a time") for name in formats.FORMATS}
    assert len(answer) > 1
    assert answer != ask("/old-abi/infer", "1, 2, 3")


def test_each_format_reads_what_the_one_before_stored(ask):
    names = list(formats.FORMATS)
    assert [ask(f"/{name}/remember", name) for name in names] == ["nothing", *names[:-1]]


@every_format
def test_what_was_not_granted_is_denied(ask, name):
    assert ask(f"/{name}/infer-other", "hi") == INVALID_INPUT
    assert ask(f"/{name}/remember-other", "hi") == ACCESS_DENIED


@every_format
def test_requests_go_only_to_the_granted_host(ask, site, name):
    other = site.url.replace("127.0.0.1", "localhost")
    assert [ask(f"/{name}/fetch", url) for url in (site.url, other)] == ["a page", NOT_ALLOWED]
    if name.startswith("october"):
        hosts = (url.removeprefix("http://") for url in (site.url, other))
        assert [ask(f"/{name}/relay", each) for each in hosts] == ["a page", "refused"]


@every_format
def test_memory_stops_growing_at_the_limit(ask, name):
    assert ask(f"/{name}/grow") == "31"


@every_format
def test_a_client_that_leaves_stops_the_guest(server, name):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
        client.sendall(b"GET /%b/spin HTTP/1.1\r\nhost: localhost\r\n\r\n" % name.encode())
        server.client.get(f"/{name}/hello")
    server.logged(f"app/{name} was stopped: the client left")


def test_time_and_the_size_of_bodies_are_limited(tmp_path):
    limits = "request_timeout_seconds = 2\nrequest_body_mib = 1\nresponse_body_mib = 1"
    with host(tmp_path, limits) as server, ThreadPoolExecutor(16) as pool:
        for name in formats.FORMATS:
            too_much = iter([bytes(1 << 20), b"!"])
            assert server.client.post(f"/{name}/upload", content=too_much).status_code == 413
            assert fails(server, f"/{name}/download", str(2 << 20))
            named = rf"app/{name} .*`limits\.response_body_mib`"
            eventually(lambda named=named: re.search(named, server.log()))
        paths = [f"/{name}/spin" for name in formats.FORMATS]
        assert {x.status_code for x in pool.map(server.client.get, paths)} == {504}
        for name in formats.FORMATS:
            server.logged(rf"app/{name} failed on GET .*request_timeout_seconds")


@pytest.mark.parametrize("name", ["old-abi", "inbound-module", "inbound-component"])
def test_a_whole_request_has_its_headers_and_one_of_spins_methods(server, name):
    response = server.client.get(f"/{name}/headers?a=b/headers", headers={"x-one": "1"})
    assert response.headers["x-one"] == "1"
    assert response.headers["spin-path-info"] == "/headers"
    assert server.client.request("TRACE", f"/{name}/").status_code == 405


@pytest.mark.parametrize("name", ["wasi-3", "wasi-3-candidate"])
def test_timers_cancelling_and_streams_follow_the_specification(ask, name):
    assert ask(f"/{name}/builtins") == "111111"


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("outside", "outside its memory"),
        ("wrong-end", "not that end of a stream<u8>"),
        ("wrong-type", "not the readable end of a future"),
        ("busy", "let go of a stream<u8> that is busy"),
        ("twice", "used a stream<u8> that is busy"),
        ("idle", "cancelled a stream<u8> that is not busy"),
        ("no-value", "dropped a future without giving it a value"),
        ("never", "can never happen"),
        ("full-set", "not empty"),
        ("running", "a call that has not ended"),
        ("not-a-set", "not the handle of any waitable set"),
        ("hoard", "limits.max_handles"),
        ("silent", "ended without a result"),
    ],
)
def test_an_async_guest_that_breaks_a_rule_fails_alone(server, ask, path, says):
    assert server.client.get(f"/wasi-3/{path}").status_code == 500
    server.logged(f"app/wasi-3 failed on GET .*{says}")
    assert ask("/wasi-3/") == "hello"


def test_a_body_that_an_async_guest_leaves_unfinished_is_not_taken_for_whole(server):
    assert fails(server, "/wasi-3/unfinished")
    server.logged("the guest ended before the body did")


def test_a_wagi_command_gets_the_variables_of_cgi(ask):
    headers = {"x-one": "1", "x-set": "by a client", "authorization": "secret", "proxy": "evil"}
    lines = ask("/wagi/a%20b/environment?c=d&e", "body", headers=headers).splitlines()
    variables = dict(line.split("=", 1) for line in lines)
    expected = {
        "CONTENT_LENGTH": "4",
        "GREETING": "grüß",
        "HTTP_X_ONE": "1",
        "HTTP_X_SET": "by the operator",
        "PATH_INFO": "/a%20b/environment",
        "PATH_TRANSLATED": "/a b/environment",
        "QUERY_STRING": "c=d&e",
        "REMOTE_ADDR": "127.0.0.1",
        "REQUEST_METHOD": "POST",
        "SCRIPT_NAME": "/wagi",
        "X_MATCHED_ROUTE": "/wagi/...",
    }
    assert {name: variables.get(name) for name in expected} == expected
    assert not {"HTTP_AUTHORIZATION", "HTTP_PROXY", "PATH"} & variables.keys()
    assert ask("/wagi/arguments?c=d&e").split() == ["/wagi/arguments", "c=d", "e"]


def test_no_header_passes_for_another_under_wagi_and_none_is_lost(ask):
    headers = [("x-user", "vouched"), ("x_user", "forged"), ("x_admin", "1")]
    headers += [("accept", "a/b"), ("accept", "c/d"), ("cookie", "a=1"), ("cookie", "b=2")]
    lines = ask("/wagi/environment", headers=headers).splitlines()
    assert {"HTTP_X_USER=vouched", "HTTP_ACCEPT=a/b, c/d", "HTTP_COOKIE=a=1; b=2"} <= set(lines)
    assert "HTTP_X_ADMIN=1" not in lines


@pytest.mark.parametrize(
    ("output", "status", "body"),
    [
        ("Status: 404 Not Found\nContent-Type: a/b\n\nnone\n\n", 404, "none\n\n"),
        ("Location: /there\r\n\r\n", 302, ""),
        ("Content-Type: a/b\nContent-Length: 99\nTransfer-Encoding: gzip\n\nshort", 200, "short"),
        ("Status: many\n\n", 502, ""),
        ("X-Other: 1\n\nbody", 500, None),
        ("Content-Type: a/b\nA B: 1\n\n", 500, None),
        ("no head", 500, None),
    ],
)
def test_a_wagi_commands_output_is_its_response(server, output, status, body):
    response = server.client.post("/wagi/raw", content=output)
    assert response.status_code == status
    assert body in (None, response.text)


def test_a_wagi_command_that_exits_with_an_error_fails(server, ask):
    assert ask("/wagi/exit", "0") == ""
    assert server.client.post("/wagi/exit", content="3").status_code == 500
    server.logged("app/wagi failed .* exited with status 3")


@pytest.mark.parametrize(
    ("action", "path", "answer"),
    [
        ("file", "/deep/é.txt", "100003 100003 end"),
        ("file", "deep/../deep/./é.txt", "100003 100003 end"),
        ("file", "/../secret", "Operation not permitted"),
        ("file", "/etc/passwd", "No such file or directory"),
        ("file", "/deep/é.txt/more", "Not a directory"),
        ("write", "/deep/é.txt", "Read-only file system"),
        ("write", "/new", "Read-only file system"),
        ("list", "/deep", ".\n..\né.txt\n"),
    ],
)
def test_preview_1_sees_only_the_mounted_files(ask, action, path, answer):
    assert ask(f"/wagi/{action}", path) == answer


def test_preview_1_has_the_clock_the_log_and_the_limit_on_handles(server, ask):
    assert int(ask("/wagi/sleep", "30")) >= 30
    ask("/wagi/log", "a line\n")
    server.logged(r"\[app/wagi\] a line")
    assert server.client.post("/wagi/hoard", content="/deep/é.txt").status_code == 500
    server.logged("it has 64 files open")


def test_run_takes_a_command_of_preview_1(ask, tmp_path):
    config = write_config(tmp_path, {"granted": tiny_model(), "other": tiny_model()})
    command = ["run", formats.built("wagi"), "--runtime-config-file", config, "--ai-model=granted"]
    answer = wasmllm(*command, "--", "/infer", "Once upon a time").stdout
    assert answer.split() == ask("/wagi/infer", "Once upon a time").split()
    assert wasmllm(*command, "--", "/exit", "7").returncode == 7


def test_an_error_names_the_component_as_the_manifest_does(tmp_path):
    source = wat.write_component(tmp_path / "0123abcd.wasm", "(module)")
    result = wasmllm("check", "-f", write_manifest(tmp_path / "spin.toml", source=source))
    assert "cannot load the component `main` of app: it does not export" in result.stderr
    assert "0123abcd" not in result.stderr


def printing(text, status):
    """A `wasi:cli/run` component that prints `text`."""
    spell, declared, imports = wat.Speller(), wit.declarations(), ""
    for name, interface, function in [
        ("write", "wasi:io/streams@0.2.6", "[method]output-stream.blocking-write-and-flush"),
        ("stdout", "wasi:cli/stdout@0.2.6", "get-stdout"),
    ]:
        signature = spell.function(declared[interface].functions[function](), function)
        imports += spell.instance(interface, f"${name}", {function: signature})
        imports += f'(core func ${name} (canon lower (func ${name} "{function}") {wat.OPTIONS}))'
    core = f"""(import "host" "stdout" (func $stdout (result i32)))
      (import "host" "write" (func $write (param i32 i32 i32 i32)))
      (data (i32.const 16) {json.dumps(text)})"""
    body = f"""(call $write (call $stdout) (i32.const 16) (i32.const {len(text)}) (i32.const 0))
      (i32.const {status})"""
    return wat.command(body, imports, ["write", "stdout"], core)


@pytest.mark.parametrize(("status", "expected"), [(0, 201), (1, 500)])
def test_a_component_can_be_a_wagi_command(tmp_path, status, expected):
    source = wat.write_component(tmp_path / "a.wasm", printing("Status: 201\n\nmade", status))
    with serve(formats.write_app(tmp_path / "spin.toml", {"wagi": source}, "")) as server:
        response = server.client.get("/wagi")
    assert (response.status_code, response.text == "made") == (expected, not status)


def test_an_async_guest_that_waits_for_a_model_stalls_no_other_request(tmp_path):
    called, released = threading.Event(), threading.Event()

    class SlowModel:
        def get(self, *_):
            called.set()
            released.wait(60)
            usage = {"promptTokenCount": 1, "generatedTokenCount": 1}
            return 200, {}, json.dumps({"text": "at last", "usage": usage}).encode()

    sources = {"wasi-3": formats.built("wasi-3")}
    manifest = formats.write_app(tmp_path / "spin.toml", sources, 'ai_models = ["granted"]')
    with upstream(SlowModel()) as remote, ThreadPoolExecutor(1) as pool:
        compute = f'[llm_compute]\ntype = "remote_http"\nurl = "{remote.url}"\nauth_token = "t"'
        with serve(
            manifest, "--runtime-config-file", write_config(tmp_path, {}, compute)
        ) as server:
            waiting = pool.submit(server.client.post, "/wasi-3/infer", content="hi")
            assert called.wait(60)
            assert server.client.get("/wasi-3/builtins").text == "111111"
            assert not waiting.done()
            released.set()
            assert waiting.result().text == "at last"
