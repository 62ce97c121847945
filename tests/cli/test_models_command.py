"""`wasmllm models`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.fake_hub import REPOSITORY, serve_hub
from tests.support.reference import pack_with_a_transposed_matrix
from tests.support.tiny_models import copy_model, edit_json, tiny_model


@pytest.fixture
def models(tmp_path):
    """Runs the command in an empty project, with a hub of its own."""

    def run(*arguments, succeeds=True):
        result = subprocess.run(
            [sys.executable, "-m", "wasmllm", "models", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in result.stderr
        assert (result.returncode == 0) == succeeds, result.stderr
        return result

    (tmp_path / "config.toml").touch()
    with serve_hub(tiny_model()) as hub:
        environment = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": "not-a-real-token",
            "WASMLLM_CACHE_DIR": str(tmp_path / "cache"),
            "WASMLLM_RUNTIME_CONFIG_FILE": str(tmp_path / "config.toml"),
            "CUDA_VISIBLE_DEVICES": "",
        }
        yield run


def test_pull_list_and_remove(models, tmp_path):
    assert "wasmllm models pull" in models("list").stderr
    pulled = models("pull", REPOSITORY, "--name", "chat")
    directory = tmp_path / ".spin" / "ai-models" / "chat"
    assert pulled.stdout == f"chat is ready in {directory}\n"
    assert "1.7/1.7 MB" in pulled.stderr
    header, row = models("list").stdout.splitlines()
    assert header.split()[0] == "NAME"
    assert row.split()[:6] == ["chat", "generator", "2", "MB", "native", "int8"]
    assert "did you mean 'chat'?" in models("remove", "chats", succeeds=False).stderr
    models("remove", "chat")
    assert list(directory.parent.iterdir()) == []


def test_the_listing_shows_each_resolved_choice_and_each_fault(models, tmp_path):
    (copy_model("llama", tmp_path / "half") / "model.safetensors").write_bytes(b"")
    (tmp_path / "config.toml").write_text(
        f"""
        models.exact = {{ path = "{tiny_model()}", dtype = "half" }}
        models.other = {{ path = "{tiny_model("gpt2")}" }}
        models.search = {{ path = "{tiny_model("bert")}" }}
        models.half = {{ path = "half" }}
        models.far.remote = {{ url = "http://127.0.0.1:1/v", auth_token = "hush" }}
        models.later = {{ hub = "{REPOSITORY}" }}
        """
    )
    listed = {entry["name"]: entry for entry in json.loads(models("list", "--json").stdout)}
    assert listed["exact"]["runs_as"] == "transformers float16 on cpu"
    assert listed["other"]["runs_as"] == "transformers float32 on cpu"
    assert listed["search"]["runs_as"].startswith("native int8 on cpu")
    assert listed["search"]["kind"] == "embedder"
    assert "model.safetensors is damaged" in listed["half"]["problem"]
    assert listed["later"]["state"] == "not-downloaded"
    assert listed["far"]["state"] == "remote"
    assert "hush" not in str(listed)
    assert "gpt2" in listed["other"]["why_not_native"]

    models("pull", "later")
    flagged = json.loads(models("list", "--json", "--dtype", "bfloat16").stdout)
    assert {entry["runs_as"] for entry in flagged} == {"transformers bfloat16 on cpu", None}
    assert [entry["name"] for entry in flagged if entry["state"] != "ready"] == ["far", "half"]


def test_verify_fails_once_a_packed_matrix_is_transposed(models, tmp_path, monkeypatch):
    directory = copy_model("llama", tmp_path / ".spin" / "ai-models" / "chat")
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    packed = pack_with_a_transposed_matrix(directory, "layers.0.self_attn.o_proj")
    failed = models("verify", "chat", succeeds=False)
    assert "FAILED" in failed.stdout
    assert f"`model.layers.0.self_attn.o_proj.weight`; delete {packed}" in failed.stderr

    packed.unlink()
    report = json.loads(models("verify", "chat", "--json").stdout)
    assert report["passed"]
    assert 0 < report["mean_kl_divergence"] < 0.005
    assert report["decode_tokens_a_second"] > 0


def test_a_model_that_would_not_load_is_listed_as_broken(models, tmp_path):
    path = copy_model("bert", tmp_path / ".spin" / "ai-models" / "search")
    edit_json(path / "1_Pooling" / "config.json", pooling_mode="median")
    listed = models("list")
    assert "broken" in listed.stdout
    assert "unknown pooling 'median'" in listed.stderr
