"""SIGHUP and `--watch`."""

import fcntl
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from tests.support import formats
from tests.support.apps import STATE, write_manifest
from tests.support.mock_server import mock_server, reply
from tests.support.python_apps import GRANTS, held
from tests.support.scripts import write_config
from tests.support.server import eventually, serve
from tests.support.tiny_models import tiny_model

ADMIN = "--admin-listen", "127.0.0.1:0"


def write_app(folder, version, grants=STATE, **options):
    """The C app, with a route that tells the version."""
    route = f'[[trigger.http]]\nroute = "/version"\nstatic_response.body = "{version}"'
    options.setdefault("source", formats.built("inbound-module"))
    return write_manifest(folder / "spin.toml", f"{grants}\n{route}", **options)


def version(server, app=None):
    return server.client.get("/version", headers={"host": f"{app}.localhost"} if app else {}).text


def test_100_reloads_under_load_fail_no_request_and_leak_nothing(tmp_path):
    config = write_config(tmp_path, {"granted": tiny_model()})
    grants, done = f'{STATE}ai_models = ["granted"]', threading.Event()

    def echo():
        while not done.wait(0.005):
            assert server.client.post("/echo", content="hi").text == "hi"

    def count():
        """Each request gives back what the one before it stored."""
        stored, number = "nothing", 0
        while not done.wait(0.005):
            number += 1
            assert server.client.post("/remember", content=str(number)).text == stored
            stored = str(number)
        return number

    def usage():
        maps = len(host.memory_maps(grouped=False))
        return host.num_fds(), host.num_threads(), maps, host.memory_info().rss >> 20

    with (
        serve(write_app(tmp_path, 0, grants), "--runtime-config-file", config, *ADMIN) as server,
        ThreadPoolExecutor() as clients,
    ):
        host, usages = psutil.Process(server.process.pid), []
        answer = server.client.post("/infer", content="Once").text
        load = [clients.submit(work) for work in (count, echo, echo)]
        try:
            for number in range(1, 121):
                write_app(tmp_path, number, grants)
                server.reload()
                assert version(server) == str(number)
                usages.append(usage())
        finally:
            done.set()
        counted, *_ = [each.result() for each in load]
        assert counted > 20
        assert server.client.post("/infer", content="Once").text == answer
        assert server.metric("model_loads_total") == 1
        assert server.metric("reloads_total", outcome="ok") == 120
        assert "error" not in server.log()
    # The least of ten, since a sample may include a version that is still closing.
    before, after = (map(min, zip(*usages[at : at + 10], strict=True)) for at in (10, 110))
    growth = [late - early for early, late in zip(before, after, strict=True)]
    print("files, threads, mappings and MiB gained:", growth)
    assert all(grown <= most for grown, most in zip(growth, (3, 6, 40, 8), strict=True)), growth


def test_a_request_ends_on_its_own_version_and_holds_up_no_reload(tmp_path):
    gate = threading.Event()
    grants = 'allowed_outbound_hosts = ["{{ site }}"]'
    with mock_server(held(gate, reply(b"late"))) as site, ThreadPoolExecutor() as clients:
        (tmp_path / ".env").write_text("SPIN_VARIABLE_SITE=http://127.0.0.1:*")
        with serve(write_app(tmp_path, 1, grants, top="variables.site.default = ''")) as server:
            slow = clients.submit(server.client.post, "/fetch", content=site.url)
            eventually(lambda: site.received)
            (tmp_path / ".env").unlink()
            for _ in range(3):
                server.reload()
            server.client.post("/fetch", content=site.url)
            server.logged("was denied a request")
            gate.set()
            assert slow.result().text == "late"
            assert len(site.received) == 1


def test_a_bad_version_changes_nothing(tmp_path):
    (tmp_path / "junk.wasm").write_text("junk")
    (config := tmp_path / "wasmllm.toml").touch()
    with serve(manifest := write_app(tmp_path, "good"), *ADMIN) as server:
        server.client.post("/remember", content="kept")
        for spoil, said in [
            (lambda: manifest.write_text("[broken"), "not valid TOML"),
            (manifest.unlink, "there is no manifest"),
            (lambda: write_app(tmp_path, 2, source='"junk.wasm"'), "not a WebAssembly file"),
            (lambda: write_app(tmp_path, 2, top="variables.key.required = true"), "`key`"),
            (lambda: write_app(tmp_path, 2, 'key_value_stores = ["other"]'), "does not define"),
        ]:
            spoil()
            assert re.search(f"(?s){said}.*the last version goes on", server.reload())
            assert version(server) == "good"
            assert server.client.post("/remember", content="kept").text == "kept"
        assert server.metric("reloads_total", outcome="failed") == 5
        config.write_text('key_value_store.other.type = "spin"\nlimits.log_kib = 1')
        assert "the change to `limits` needs a restart" in server.reload()
        assert server.client.post("/remember-other", content="new").text == "nothing"


def test_apps_come_and_go_with_their_folders_and_keep_their_state(tmp_path):
    def remember(app):
        return server.client.post("/remember", content=app, headers={"host": f"{app}.localhost"})

    write_app(tmp_path / "apps/one", 1, name="one")
    (tmp_path / "apps/one/wasmllm.toml").write_text("an app's own file is not the host's")
    with serve(tmp_path / "apps", cwd=tmp_path) as server:
        remember("one")
        write_app(tmp_path / "apps/two", 2, name="two")
        server.reload()
        assert [version(server, app) for app in ("one", "two")] == ["1", "2"]
        assert [remember(app).text for app in ("one", "two")] == ["one", "nothing"]
        shutil.rmtree(tmp_path / "apps/one")
        server.reload()
        assert (version(server), remember("two").text) == ("2", "two")


def test_a_removed_apps_request_to_itself_reaches_no_other_app(tmp_path):
    def url():
        yield b"/ver"
        shutil.rmtree(tmp_path / "apps/one")
        server.reload()
        yield b"sion"

    write_app(tmp_path / "apps/one", "first", 'allowed_outbound_hosts = ["http://self"]', name="a")
    write_app(tmp_path / "apps/two", "second", name="b")
    with serve(tmp_path / "apps", cwd=tmp_path) as server:
        assert server.client.post("/fetch", content="/version").text == "first"
        assert "no longer served" in server.client.post("/fetch", content=url()).text


def test_an_app_whose_manifest_has_gone_is_not_taken_for_a_folder_of_apps(tmp_path):
    manifest = write_app(tmp_path, "real")
    write_app(tmp_path / "fixture", "fixture")
    with serve(tmp_path) as server:
        manifest.unlink()
        assert "there is no manifest" in server.reload()
        assert version(server) == "real"


def test_what_came_through_a_pipe_is_read_once(tmp_path):
    def piped(text):
        """As a shell's `<(...)` gives it."""
        reading, writing = os.pipe()
        os.write(writing, text.encode())
        os.close(writing)
        pipes.append(reading)
        stack.callback(os.close, reading)
        return f"/dev/fd/{reading}"

    grants = 'key_value_stores = ["other"]\nallowed_outbound_hosts = ["{{ site }}"]'
    manifest, pipes = write_app(tmp_path, 1, grants, top="variables.site.required = true"), []
    with ExitStack() as stack:
        flags = ["--runtime-config-file", piped('key_value_store.other.type = "spin"')]
        flags += ["--variable", f"site=@{piped('http://self')}"]
        with serve(manifest, *flags, pass_fds=pipes) as server:
            server.client.post("/remember-other", content="kept")
            assert "Reloaded" in server.reload()
            assert server.client.post("/remember-other", content="new").text == "kept"
            assert server.client.post("/fetch", content="/version").text == "1"
        with serve(piped(write_app(tmp_path, 2, "").read_text()), pass_fds=pipes) as server:
            assert "the reload failed" in server.reload()
            assert version(server) == "2"


def test_closing_its_terminal_stops_the_host(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "wasmllm", "up", "--listen=127.0.0.1:0"]
    with subprocess.Popen(
        [*command, "-f", write_app(tmp_path, 1)],
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(2, termios.TIOCSCTTY, 0),
    ) as host:
        try:
            os.close(theirs)
            with open(ours) as terminal:  # noqa: PTH123 - a descriptor
                assert any("Serving" in line for line in terminal)
            host.wait(60)
        finally:
            host.kill()


def test_watch_builds_what_an_edit_touches(tmp_path):
    (source := tmp_path / "src/deep/main.txt").parent.mkdir(parents=True)
    source.write_text("true")
    # As some toolchains do, it writes one of its own inputs each time.
    steps = ["echo built >> ../builds", "echo same > made.txt", "sh deep/main.txt"]
    steps += [f"cp {formats.built('inbound-module')} ../app.wasm"]
    build = f"build = {{ command = {steps}, workdir = 'src', watch = ['**/*.txt', '!notes.txt'] }}"
    (tmp_path / "static").mkdir()
    (tmp_path / "src/made.txt").write_text("same\n")
    grants = f"{build}\nfiles = ['static']"

    def builds():
        return (tmp_path / "builds").read_text().count("built")

    with serve(write_app(tmp_path, 1, grants, source='"app.wasm"'), "--watch") as server:
        server.logged("Reloaded")
        (tmp_path / "src/notes.txt").touch()
        write_app(tmp_path, 2, grants, source='"app.wasm"')
        eventually(lambda: version(server) == "2")
        assert "Reloaded" in server.reload((tmp_path / "static/new.css").touch)
        assert builds() == 1
        source.write_text("echo no such thing >&2; false")
        server.logged("(?s)no such thing.*the last version goes on")
        assert server.client.get("/").text == "hello"
        source.write_text("echo mended >&2")
        server.logged("(?s)mended.*Reloaded")


PYTHON_APP = """
from wasmllm_sdk import http
import words

def tell_twice(url):
    for _ in range(2 if url else 0):
        http.fetch(url, body=words.WORD).text()

@http.handler
def handle(request):
    return http.Response(words.WORD).after(tell_twice, request.text())
"""


def test_watch_shows_a_python_edit_and_work_after_a_response_outlasts_it(tmp_path):
    (tmp_path / "app.py").write_text(PYTHON_APP)
    (words := tmp_path / "words.py").write_text("WORD = 'first'")
    grants, gate = f"{GRANTS}build.command = 'wasmllm build app.py'", threading.Event()
    with (
        mock_server(held(gate, reply(b""))) as site,
        serve(write_app(tmp_path, 1, grants, source='"app.wasm"'), "--watch") as server,
    ):
        said = server.reload(lambda: words.write_text("WORD = 1 / 0"))
        assert re.search(r"words.py\", line 1.*\n.*WORD = 1 / 0\n(.*\n)*.*ZeroDivisionError", said)
        leaves = {"connection": "close"}
        assert server.client.post("/", content=site.url, headers=leaves).text == "first"
        server.reload(lambda: words.write_text("WORD = 'second'"))
        assert server.client.get("/").text == "second"
        server.process.terminate()
        server.logged("Stopping")
        gate.set()
        assert server.process.wait(60) == 0
        assert [each.content for each in site.received] == [b"first"] * 2
