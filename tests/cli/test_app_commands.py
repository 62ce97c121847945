"""`new`, `build`, `check`, and what `up` does before it serves."""

import os
import subprocess
import sys

import pytest

from tests.support.apps import STATE, app_guest, wasmllm, write_manifest
from tests.support.fake_hub import REPOSITORY, serve_hub
from tests.support.guests import ROOT
from tests.support.http_scripts import evaluate
from tests.support.server import start
from tests.support.tiny_models import copy_model, edit_json, tiny_model
from wasmllm.apps.scaffold import create_app
from wasmllm.building import build_guest
from wasmllm.config.manifest import load_manifest
from wasmllm.errors import ComponentError, ConfigError
from wasmllm.machine import cache_directory


def test_a_new_app_is_the_whole_example_and_passes_its_own_tests(tmp_path):
    create_app(folder := tmp_path / 'my "café"', "python")
    assert load_manifest(folder).name == 'my "café"'
    example = ROOT / "examples/chat-page"
    for file in (*example.glob("*.py"), *example.glob("static/*"), example / "wasmllm.toml"):
        assert (folder / file.relative_to(example)).read_bytes() == file.read_bytes()
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, check=True)


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "app.py").write_text("mine")
    with pytest.raises(ConfigError, match=r"app\.py exists already"):
        create_app(tmp_path, "python")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("app.py", "mine")]


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        (["echo one > ../made.wasm", "echo two | tee -a ../made.wasm"], None),
        (["exit 3", "touch ../made.wasm"], "`exit 3` ended with status 3"),
        (["true"], "did not make made.wasm"),
    ],
)
def test_build_runs_the_manifests_commands(tmp_path, commands, message):
    (tmp_path / "a b").mkdir()
    build = f'build = {{ command = {commands}, workdir = "a b" }}'
    result = wasmllm(
        "build", "-f", write_manifest(tmp_path / "spin.toml", build, source='"made.wasm"')
    )
    assert (result.returncode, result.stdout) == (1 if message else 0, "")
    if message:
        assert message in result.stderr
    else:
        assert (tmp_path / "made.wasm").read_text() == "one\ntwo\n"


def test_check_reports_everything_and_changes_nothing(tmp_path):
    grants = f'{STATE}ai_models = ["tiny"]\ntool.other.key = 1'
    write_manifest(tmp_path / "spin.toml", grants, source=app_guest())
    result = wasmllm("check", "--variable", "unused=1", cwd=tmp_path)
    assert result.returncode == 1
    assert "error: tiny: there is no model named 'tiny'" in result.stderr
    assert "`component.main.tool` is not honoured" in result.stderr
    assert "no app declares the variable `unused`" in result.stderr

    (tmp_path / "wasmllm.toml").write_text(f"models.tiny.path = '{tiny_model()}'")
    result = wasmllm("check", "-f", tmp_path)
    assert result.returncode == 0
    assert "fail if called: wasi:sockets" in result.stdout
    assert f"model tiny: {tiny_model()}" in result.stdout
    assert sorted(file.name for file in tmp_path.iterdir()) == ["spin.toml", "wasmllm.toml"]


def test_check_fails_for_a_model_that_would_not_load(tmp_path):
    write_manifest(tmp_path / "spin.toml", 'ai_models = ["search"]', source=app_guest())
    path = copy_model("bert", tmp_path / ".spin" / "ai-models" / "search")
    edit_json(path / "1_Pooling" / "config.json", pooling_mode="median")
    result = wasmllm("check", cwd=tmp_path)
    assert result.returncode == 1
    assert "unknown pooling 'median'" in result.stderr


def test_what_is_missing_is_named_with_its_remedy(tmp_path):
    assert "make an app with `wasmllm new`" in wasmllm("up", cwd=tmp_path).stderr
    write_manifest(tmp_path / "spin.toml", 'build.command = "true"', source='"app.wasm"')
    assert "run `wasmllm build`, or pass --build" in wasmllm("up", cwd=tmp_path).stderr


def test_up_fetches_the_model_of_the_apps_own_config(tmp_path):
    def count(call):
        return call.llm.infer("tiny", "a", max_tokens=3, temperature=0).usage.generated_token_count

    write_manifest(tmp_path / "spin.toml", 'ai_models = ["tiny"]', source=app_guest())
    (tmp_path / "wasmllm.toml").write_text(f'models.tiny.hub = "{REPOSITORY}"')
    # A cache of its own for models, which keeps the compiled components.
    (cache := tmp_path / "cache").mkdir()
    (cache / "components").symlink_to(cache_directory("components"))
    with serve_hub(tiny_model()) as hub:
        environment = {**os.environ, "HF_ENDPOINT": hub.url, "WASMLLM_CACHE_DIR": str(cache)}
        with start("up", cwd=tmp_path, env=environment) as server:
            assert ("model.safetensors", 0) in hub.downloads
            assert evaluate(server, count) == 3


@pytest.mark.parametrize(
    ("module", "message"),
    [("http", "no entry point.*@http.handler"), ("sqlite", "only an HTTP app has")],
)
def test_an_app_without_a_handler_is_told_so(tmp_path, module, message):
    (tmp_path / "app.py").write_text(f"from wasmllm_sdk import {module}")
    with pytest.raises(ComponentError, match=message):
        build_guest(tmp_path / "app.py", tmp_path / "app.wasm")
