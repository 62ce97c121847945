"""Starting and stopping `wasmllm up`."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from wasmtime import wat2wasm

from tests.support import wat
from tests.support.http_scripts import evaluate, script, write_app, write_limits
from tests.support.server import eventually, serve
from tests.support.tiny_models import tiny_model
from tests.support.wat import SILENT

MANIFEST = """
spin_manifest_version = 2
application.name = "app"
trigger.http = [{ route = "/...", component = "main" }]
component.main.source = "app.wasm"
"""


def importing(name, function):
    return SILENT.replace("(component", f'(component (import "{name}" (instance {function}))')


def write_wat_app(directory, text):
    (directory / "app.wasm").write_bytes(wat2wasm(text))
    (directory / "spin.toml").write_text(MANIFEST)
    return directory / "spin.toml"


def refusal(manifest, address="127.0.0.1:0"):
    command = [sys.executable, "-m", "wasmllm", "up", "-f", manifest, "--listen", address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("(module)", "cannot load the component `main` of app: it does not export wasi:http"),
        (
            importing("wasi:http/client@0.3.0", '(export "send" (func async))'),
            "it imports `send` of wasi:http/client@0.3.0 with the wrong type",
        ),
        (
            importing("wasi:random/random@0.2.3", '(export "get-random-u64" (func (result u32)))'),
            "it has `func() -> u32` where the host has `func() -> u64`",
        ),
        (wat.command("(i32.const 0)"), "`wasmllm run` runs wasi:cli/run"),
    ],
    ids=["core module", "WASI 0.3", "wrong types", "command"],
)
def test_what_cannot_be_served_gets_one_message(tmp_path, text, says):
    assert says in refusal(write_wat_app(tmp_path, text))


def test_an_address_that_cannot_be_used_gets_one_message(tmp_path):
    manifest = write_wat_app(tmp_path, SILENT)
    assert "write HOST:PORT" in refusal(manifest, "3000")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(manifest, f"127.0.0.1:{taken.getsockname()[1]}")


def test_a_restart_compiles_nothing_and_an_unserved_import_does_not_stop_it(tmp_path):
    manifest = write_wat_app(tmp_path, importing("fermyon:spin/redis", '(export "get" (func))'))
    compiled = []
    for _ in range(2):
        with serve(manifest, env={**os.environ, "WASMLLM_CACHE_DIR": str(tmp_path)}) as server:
            server.client.get("/")
            server.logged("without setting a response")
            compiled.append("Compiling" in server.log())
    assert compiled == [True, False]


def wait_for_body(call):
    body, output = call.begin()
    call.write(output, b"begun")
    call.write(output, b"".join(call.chunks(call.request)))
    call.finish(body, output)


def spin(call):
    print("spinning", flush=True)
    while True:
        pass


def refuses_connections(server):
    try:
        httpx.get(f"{server.url}/.well-known/spin/health", trust_env=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


def test_sigterm_lets_requests_finish(tmp_path):
    head = f"host: test\r\ncontent-length: 5\r\nx-script: {script(wait_for_body)['x-script']}"
    with (
        serve(write_app(tmp_path)) as server,
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as connection,
        connection.makefile("rwb") as client,
    ):
        client.write(f"POST / HTTP/1.1\r\n{head}\r\n\r\n".encode())
        client.flush()
        assert b"begun\r\n" in client
        server.process.terminate()
        eventually(lambda: refuses_connections(server))
        client.write(b"ended")
        client.flush()
        assert client.read() == b"5\r\nended\r\n0\r\n\r\n"
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("sent", "patience", "code"), [(signal.SIGTERM, 0.2, 0), (signal.SIGINT, 600, 130)]
)
def test_stragglers_are_stopped_late_by_sigterm_and_at_once_by_ctrl_c(
    tmp_path, sent, patience, code
):
    flags = write_limits(tmp_path, shutdown_timeout_seconds=patience)
    with serve(write_app(tmp_path), *flags) as server, ThreadPoolExecutor() as pool:
        straggler = pool.submit(server.client.get, "/", headers=script(spin))
        server.logged("spinning")
        server.process.send_signal(sent)
        assert (straggler.result().status_code, server.process.wait(60)) == (503, code)
        assert "Traceback" not in server.log()
        assert "error" not in server.log()


def test_a_client_that_leaves_stops_its_generation_and_the_host_leaves_no_worker(tmp_path):
    def generate(call):
        import time

        options = call.generation.Options()
        options.set_max_tokens(400)
        options.set_logit_bias([(100, 100.0)])
        generation = call.generation.generate("tiny", call.llm.Prompt_Text("Once"), options)
        generation.next()
        _body, output = call.begin()
        call.write(output, b"begun")
        time.sleep(600)

    def is_busy(call):
        prompt, options = call.llm.Prompt_Text("Once"), call.generation.Options()
        options.set_max_tokens(1)
        try:
            call.generation.generate("tiny", prompt, options).rest()
        except call.Err:
            return True
        return False

    # The tenant may have one generation at a time, so a second one tells whether the first lives.
    config = f'[models.tiny]\npath = "{tiny_model()}"\n[tenants.app]\nmax_concurrent_requests = 1'
    manifest = write_app(tmp_path, component='ai_models = ["tiny"]')
    with serve(manifest, *write_limits(tmp_path, config)) as server:
        with server.client.stream("GET", "/", headers=script(generate)):
            assert evaluate(server, is_busy)
        eventually(lambda: not evaluate(server, is_busy))
        workers = psutil.Process(server.process.pid).children()
    assert workers
    assert psutil.wait_procs(workers, 60)[1] == []
