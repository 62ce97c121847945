"""The HTTP examples, unchanged, on real models. Two are built by Spin's own toolchains."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest

from tests.support.guests import ROOT, built
from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.server import serve
from tests.support.spin_toolchains import spin_example
from tests.support.upstream import upstream

PAGES = {
    "/bees": b"Bees collect nectar from flowers and turn it into honey inside their hive.",
    "/trains": b"The night train leaves the station at ten and reaches the coast by morning.",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def site():
    with upstream({path: (200, {}, text) for path, text in PAGES.items()}) as opened:
        yield opened


@pytest.fixture(scope="module")
def server(folder, site):
    """One host for the three. The JS app's component comes from a URL, as a released one would."""
    questions = folder / "qa"
    shutil.copytree(
        ROOT / "examples/document-qa", questions, ignore=shutil.ignore_patterns(".spin")
    )
    shutil.copy(built("examples/document-qa/app.py"), questions / "app.wasm")
    python, js = (spin_example(name, folder / name) for name in ("spin-python", "spin-js"))
    component = js.with_name("app.wasm").rename(folder / "released.wasm").read_bytes()
    site.pages["/desk.wasm"] = 200, {}, component
    digest = hashlib.sha256(component).hexdigest()
    source = f'{{ url = "{site.url}/desk.wasm", digest = "sha256:{digest}" }}'
    js.write_text(js.read_text().replace('"app.wasm"', source))
    (config := folder / "config.toml").write_text(
        f"models.llama2-chat.path = {json.dumps(str(snapshot(SMOL)))}\n"
        'models.llama2-chat.prompt_format = "chat"\n'
        f"models.all-minilm-l6-v2.path = {json.dumps(str(snapshot(MINILM)))}\n"
    )
    flags = "--runtime-config-file", config, "--variable", f"site={site.url}"
    with serve(python, "-f", js, "-f", questions, *flags) as opened:
        yield opened


def test_the_app_on_spins_python_sdk(server, site):
    first = server.client.get("/summary/bees").json()
    assert "honey" in first["summary"].lower()
    assert server.client.get("/summary/bees").json() == {
        "summary": first["summary"],
        "cached": True,
    }
    assert [path for _, path, *_ in site.requests].count("/bees") == 1
    assert "train" in server.client.get("/summary/trains").json()["summary"].lower()
    assert server.client.post("/search", content="insects").json() == ["/bees", "/trains"]
    assert server.client.post("/search", content="railway").json() == ["/trains", "/bees"]
    assert server.client.get("/summary/missing").status_code == 502


def test_the_app_on_spins_js_sdk(server):
    for ticket, team in {
        "I was charged twice this month": "billing",
        "My package has not arrived": "shipping",
    }.items():
        answer = server.client.post("/tickets", content=ticket).json()
        assert answer["team"] == team
        assert len(answer["reply"].split()) >= 3
        assert 3 <= answer["usage"]["generatedTokenCount"] <= 40
    assert server.client.post("/tickets").status_code == 400


def test_the_documents_app_passes_its_own_tests():
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_app.py"]
    subprocess.run(command, cwd=ROOT / "examples/document-qa", check=True)


def test_questions_are_answered_from_the_documents_as_they_are_now(server, folder):
    def ask(question):
        return server.client.post("/ask", content=question).text

    answer = ask("How many days may a member keep a borrowed tool?")
    assert "14" in answer
    assert "Sources: borrowing.md" in answer
    assert ask("Who painted the Mona Lisa?") == "The documents say nothing about that.\n"
    (folder / "qa/documents/borrowing.md").write_text("A member may keep a tool for 30 days.")
    assert "30" in ask("How many days may a member keep a borrowed tool?")
