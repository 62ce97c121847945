"""Guests that a release built, and the data that it stored, under today's code."""

import ast
import json
import subprocess
from pathlib import Path

import pytest

from tests.release.releases import RELEASES, TODAY, why_missing
from tests.support.tiny_models import tiny_model

GUESTS = Path(__file__).parent / "guests"
LABELS = ("default", "named")
MANIFEST = """
spin_manifest_version = 2
application.name = "{name}"
variables.owner.default = "{name}"

[[trigger.http]]
route = "/{name}/..."
component = "main"

[component.main]
source = {source}
ai_models = ["tiny", "bert"]
key_value_stores = ["default", "named"]
sqlite_databases = ["default", "named"]
variables.owner = "{{{{ owner }}}}"
"""
CONFIG = """
state_dir = "state"
key_value_store.named = {{ type = "spin", path = "named/entries.db" }}
sqlite_database.named = {{ type = "spin", path = "named/rows.db" }}
models.tiny = {{ path = {tiny}, threads = 1 }}
models.bert = {{ path = {bert}, threads = 1 }}
"""


@pytest.fixture
def config(tmp_path):
    paths = {"tiny": tiny_model("llama"), "bert": tiny_model("bert")}
    quoted = {name: json.dumps(str(path)) for name, path in paths.items()}
    (tmp_path / "config.toml").write_text(CONFIG.format(**quoted))
    return tmp_path / "config.toml"


def up(installation, config, component, *names):
    flags = ["--runtime-config-file", config]
    for name in names:
        manifest = config.parent / name / "spin.toml"
        manifest.parent.mkdir(exist_ok=True)
        manifest.write_text(MANIFEST.format(name=name, source=json.dumps(str(component))))
        flags += ["-f", manifest]
    return installation.start("up", *flags)


def stored(response):
    answer = response.raise_for_status().json()
    return {label: ast.literal_eval(state) for label, state in answer.items()}


def state_with(owner, *texts):
    state = {}
    for label in LABELS:
        notes = [(count, f"{owner}, {label}: {text}") for count, text in enumerate(texts, 1)]
        entries = {f"note é {count}": note.encode() + b"\0\xff" for count, note in notes}
        rows = [(count - (1 << 62), count / 4, note, b"\0\xff", None) for count, note in notes]
        state[label] = ({"count": len(texts).to_bytes(8, "little"), **entries}, rows)
    return state


def assert_same_answers(before, now):
    assert all(before["exact"].values())
    assert now["exact"] == before["exact"]
    for name, numbers in before["close"].items():
        assert now["close"][name] == pytest.approx(numbers, rel=0.02, abs=0.02), name


def test_a_released_app_goes_on_with_its_data_and_models(release, config):
    component = release.build(GUESTS / "app.py")
    with up(release, config, component, "older") as server:
        assert stored(server.client.post("/older/", content="één")) == state_with("older", "één")
        before = server.client.get("/older/models").raise_for_status().json()
    with up(release, config, component, "older", "newer") as server:
        assert stored(server.client.post("/newer/", content="één")) == state_with("newer", "één")
        server.process.kill()  # So that its last writes are only in SQLite's log.

    # Only the `.owner` notes say that the first files are not the newcomer's.
    with up(TODAY, config, component, "newcomer", "newer", "older") as server:
        for name in ("newer", "older"):
            assert stored(server.client.get(f"/{name}/")) == state_with(name, "één")
            after = stored(server.client.post(f"/{name}/", content="two"))
            assert after == state_with(name, "één", "two")
        fresh = stored(server.client.post("/newcomer/", content="new"))
        assert fresh == state_with("newcomer", "new")
        assert_same_answers(before, server.client.get("/older/models").json())


def test_a_released_command_gets_the_same_answers(release, config):
    command = ["-m", "wasmllm", "run", release.build(GUESTS / "program.py")]
    command += ["--runtime-config-file", config, "--ai-model=tiny", "--ai-model=bert", "--", "a b"]
    before, now = (json.loads(each.python(*command)) for each in (release, TODAY))
    assert now["arguments"] == ["a b"]
    assert_same_answers(before, now)


def test_a_copy_without_the_history_says_what_it_lacks(tmp_path):
    commit = next(iter(RELEASES.values()))
    assert "no git history" in why_missing(commit, tmp_path)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert "git fetch --unshallow" in why_missing(commit, tmp_path)
