"""Drafts, and through them the SDK's own handlers: one base serves any app's source."""

import json
import textwrap
import threading
import zipfile

import pytest

from tests.support.apps import write_manifest
from tests.support.mock_server import mock_server, reply
from tests.support.python_apps import GRANTS, held, in_two_halves, run_in, says, write_model
from tests.support.server import eventually, serve
from wasmllm.building.drafts import draft
from wasmllm.config.manifest import load_manifest
from wasmllm.errors import ComponentError

APP = """
import asyncio, os, pathlib
from wasmllm_sdk import http, key_value, llm
import words

AT_IMPORT = pathlib.Path(__file__).with_name("prompt.txt").read_text(), os.environ.get("MODE")

async def note(key, url):
    key_value.open().set(key, http.fetch(url, body="a").text())

async def shouted(text):
    async with asyncio.timeout(100), llm.stream_chat("chat", text) as stream:
        async for piece in stream:
            yield piece.upper()

async def answer(request):
    match request.path:
        case "/shout":
            return http.EventResponse(shouted(request.text()))
        case "/task":
            asyncio.create_task(later(request.text()))
            return http.Response("accepted")
    raise http.HttpError(418)

async def later(url):
    await asyncio.sleep(0.01)
    await note("task", url)

@http.handler
def handle(request):
    match request.path:
        case "/":
            now = os.path.exists("prompt.txt"), os.environ["MODE"]
            return http.JsonResponse([words.WORD, AT_IMPORT, now])
        case "/file":
            return http.FileResponse("/", request.text())
        case "/after":
            response = http.Response(iter(["accepted"])).after(divmod, 1, 0)
            return response.after(note, "after", request.text())
        case "/run":
            exec(request.body, scope := {})
            return http.Response(repr(scope["result"]))
    return answer(request)
"""


def drafted(folder, app=APP, word="first", command="wasmllm build app.py"):
    (folder / "app.py").write_text(textwrap.dedent(app))
    (folder / "words.py").write_text(f"WORD = {word!r}")
    (folder / "prompt.txt").write_text("Be brief.")
    build = f"build.command = {json.dumps(command)}"
    manifest = load_manifest(write_manifest(folder / "spin.toml", build, source='"app.wasm"'))
    return draft(manifest.components["main"], folder)


@pytest.fixture(scope="module")
def model():
    with mock_server() as mock:
        yield mock


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    """It serves the first draft, which a second and a broken edit follow."""
    folder = tmp_path_factory.mktemp("my äpp")
    first, second = drafted(folder), drafted(folder, word="second")
    assert first.source == second.source
    (folder / "app.py").write_text("broken(")
    write_model(folder, model)
    [mount] = first.files
    files = f'{{ source = {json.dumps(mount.source)}, destination = "{mount.destination}" }}'
    grants = f'{GRANTS}environment.MODE = "on"\nfiles = [{files}]'
    with serve(write_manifest(folder / "spin.toml", grants, source=json.dumps(first.source))) as up:
        yield up


def test_a_draft_sees_what_a_build_does_and_outlasts_later_edits(server):
    assert server.client.get("/").json() == ["first", ["Be brief.", None], [False, "on"]]


@pytest.mark.parametrize("path", [".wasmllm-draft.zip", "/./.wasmllm-draft.zip/."])
def test_a_site_at_the_root_does_not_serve_a_drafts_source(server, path):
    exists = f"import pathlib; result = pathlib.Path('/', {path!r}).is_file()"
    assert server.client.post("/run", content=exists).text == "True"
    assert server.client.post("/file", content=path).status_code == 404


def test_a_draft_leaves_out_the_files_that_hold_secrets(tmp_path):
    for name in (".env", "wasmllm.toml"):
        (tmp_path / name).write_text("key = 'secret'")
    with zipfile.ZipFile(drafted(tmp_path).files[0].source) as archive:
        assert archive.namelist() == ["app.py", "prompt.txt", "spin.toml", "words.py"]


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("import words\nwords.missing()", r'app\.py", line 3, in <module>\n    words\.missing\(\)'),
        ("def broken(:", "SyntaxError"),
        ("llm.infer('chat', 'hi')", "at build time"),
        ("", "no entry point"),
    ],
)
def test_a_broken_edit_fails_as_its_build_would(tmp_path, ending, said):
    with pytest.raises(ComponentError, match=said):
        drafted(tmp_path, f"from wasmllm_sdk import http, llm\n{ending}")


@pytest.mark.parametrize(
    "command", ["make", "wasmllm build app.py && true", "wasmllm build app.py -o other.wasm"]
)
def test_any_other_build_has_no_draft(tmp_path, command):
    assert drafted(tmp_path, command=command) is None


def test_an_async_handler_streams_and_fails_as_a_plain_one_does(server, model):
    gate, answer = in_two_halves("one", "two")
    model.script[:] = [answer]
    with server.client.stream("POST", "/shout", content="hi") as response:
        pieces = response.iter_text()
        assert next(pieces) == "data: ONE\n\n"
        gate.set()
        assert "".join(pieces) == "data: TWO\n\n"
    assert server.client.get("/other").status_code == 418


@pytest.mark.parametrize("kind", ["after", "task"])
def test_work_goes_on_after_the_response(server, kind):
    def stored(key):
        from wasmllm_sdk import key_value

        return key_value.open().get(key)

    gate = threading.Event()
    with mock_server(held(gate, reply(b"done"))) as api:
        assert server.client.post(f"/{kind}", content=api.url).text == "accepted"
        gate.set()
        eventually(lambda: run_in(server, stored, kind) == b"done")
    if kind == "after":
        server.logged("ZeroDivisionError")


def test_asyncio_runs_inside_a_plain_handler(server, model):
    def both():
        import asyncio

        from wasmllm_sdk import llm

        async def main():
            calls = llm.stream_chat("chat", "a"), asyncio.to_thread(llm.chat, "chat", "b")
            return [answer.text for answer in await asyncio.gather(*calls)]

        return asyncio.run(main())

    model.script[:] = [says("An answer")]
    assert run_in(server, both) == ["An answer"] * 2
