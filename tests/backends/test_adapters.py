"""Adapters as model names, from the config to a real worker."""

import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest

from tests.support.adapters import write_adapter
from tests.support.apps import app_guest, wasmllm, write_manifest
from tests.support.engines import request, worker_processes
from tests.support.scripts import write_config
from tests.support.server import eventually
from tests.support.serving import model_server
from tests.support.tiny_models import copy_model, edit_json, tiny_model
from wasmllm.backends import open_backend
from wasmllm.calls import Deadline, drain
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError, ErrorKind, InferenceError
from wasmllm.inference import EmbedRequest, EvaluateRequest, Query
from wasmllm.models import inventory

STORY = "Once upon a time there was a ferry. " * 4


def tables(folder, count=2, base=(), rank=8, **more):
    models = {"base": {"path": tiny_model("llama"), "threads": 1, **dict(base)}}
    for number in range(count):
        write_adapter(tiny_model("llama"), folder / f"tone {number} é", number, rank)
        models[f"tone-{number}"] = {"base": "base", "adapter": f"tone {number} é", **more}
    return models


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(models, more=""):
            config = load_runtime_config(write_config(tmp_path, models, more), state_dir=tmp_path)
            return stack.enter_context(closing(open_backend(config)))

        yield start


def complete(backend, model, **options):
    asked = request(STORY, model=model, **{"max_tokens": 12, "temperature": 0} | options)
    return drain(backend.submit(asked), Deadline(120)).tokens


def test_adapters_share_one_worker_and_answer_together_as_alone(start, tmp_path):
    backend = start(models := tables(tmp_path, 4))
    alone = [complete(backend, name, tenant="first") for name in models]
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(lambda name: complete(backend, name), [*models] * 2)) == alone * 2
    [status] = backend.status()
    assert (len(set(alone)), len(worker_processes()), status.loads) == (5, 1, 1)
    assert (set(status.names), set(status.adapters)) == (set(models), set(models) - {"base"})


def test_a_context_is_evaluated_with_its_adapter(start, tmp_path):
    backend, queries = start(tables(tmp_path, 1)), (Query(tuple(range(5, 45)), candidates=3),)
    base, first, again = (
        backend.submit(EvaluateRequest(model=name, tenant="shop", queries=queries))
        .result(Deadline(120))
        .answers
        for name in ("base", "tone-0", "tone-0")
    )
    assert base != first == again


@pytest.mark.parametrize("change", ["weights", "config", "link"])
def test_a_changed_folder_is_never_answered_from_the_old_ones_cache(start, tmp_path, change):
    old, new = (write_adapter(tiny_model(), tmp_path / name) for name in ("old", "new"))
    if change == "config":
        edit_json(new / "adapter_config.json", lora_alpha=20)
    else:
        write_adapter(tiny_model(), new, seed=1)
    (live := tmp_path / "live").symlink_to(old)
    adapters = {name: {"base": "base", "adapter": name} for name in ("live", "new")}
    backend = start(tables(tmp_path, 0) | adapters)
    before, expected = complete(backend, "live"), complete(backend, "new", tenant="another")
    running = backend.submit(request(STORY, model="live", max_tokens=12, temperature=0))
    opening = running.read(Deadline(120)).tokens
    assert backend.status()[0].cached_tokens > 16
    if change == "link":
        live.unlink()
        live.symlink_to(new)
    else:
        shutil.copytree(new, old, dirs_exist_ok=True)
    assert complete(backend, "live") == expected != before
    assert opening + drain(running, Deadline(120)).tokens == before


def test_adapters_past_the_budget_take_turns_and_idle_ones_go(start, tmp_path):
    models = tables(tmp_path, 6, {"adapter_memory_mib": 1}, rank=100, idle_unload_seconds=0.5)
    backend, sizes = start(models), []

    def answer(name):
        tokens = complete(backend, name)
        sizes.append(backend.status()[0].adapter_bytes)
        return tokens

    with ThreadPoolExecutor(7) as pool:
        together = list(pool.map(answer, models))
    assert 1 << 18 < max(sizes) <= 1 << 20
    eventually(lambda: not backend.status()[0].adapters)
    assert [complete(backend, name, tenant="another") for name in models] == together
    assert backend.status()[0].loads == 1


def test_a_request_that_is_given_up_lets_go_of_its_adapter(start, tmp_path):
    backend = start(tables(tmp_path, 1, idle_unload_seconds=0.1))
    endless = request(model="tone-0", max_tokens=480, logit_bias=((2, -100.0),))
    backend.submit(endless).close()
    with closing(backend.submit(endless)) as call:
        call.read(Deadline(120))
        assert backend.status()[0].adapters == ("tone-0",)
    eventually(lambda: not backend.status()[0].adapters)


def test_a_broken_adapter_fails_alone_and_works_once_it_is_mended(start, tmp_path):
    backend = start(tables(tmp_path))
    edit_json(file := tmp_path / "tone 0 é" / "adapter_config.json", use_dora=True)
    with pytest.raises(InferenceError, match=r"cannot load `tone-0`.*use_dora"):
        complete(backend, "tone-0")
    assert complete(backend, "tone-1")
    edit_json(file, use_dora=False)
    assert complete(backend, "tone-0")
    assert (backend.status()[0].loads, backend.status()[0].failures) == (1, 0)


def test_an_encoders_adapter_on_a_base_in_the_models_directory(start, tmp_path):
    copy_model("bert", tmp_path / "ai-models" / "bert")
    write_adapter(tiny_model("bert"), tmp_path / "legal", layers=["query", "dense"])
    backend = start({"legal": {"base": "bert", "adapter": "legal"}})
    plain, adapted = (
        backend.submit(EmbedRequest(model=name, tenant="shop", texts=("a ferry",)))
        .result(Deadline(120))
        .vectors[0]
        for name in ("bert", "legal")
    )
    assert (np.dot(plain, adapted) < 0.9, len(worker_processes())) == (True, 1)


def test_a_quota_counts_an_adapters_tokens(start, tmp_path):
    backend = start(tables(tmp_path, 1), "tenants.shop.tokens_per_minute = 130")
    with pytest.raises(InferenceError) as caught:
        [complete(backend, "tone-0") for _ in range(5)]
    assert caught.value.kind is ErrorKind.QUOTA


def test_serve_grants_answers_and_shows_an_adapter_by_its_name(tmp_path):
    tenant = 'tenants.shop = { api_keys = ["key"], models = ["tone-0"], admin = true }'
    with (
        model_server(tmp_path, tables(tmp_path, preload=True), tenant) as server,
        httpx.Client(base_url=server.url, headers={"authorization": "Bearer key"}) as client,
    ):
        eventually(lambda: client.get("/ready").status_code == 200)
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["tone-0"]
        granted, base, other = (
            client.post("/v1/completions", json={"model": name, "prompt": "Once"}, timeout=120)
            for name in ("tone-0", "base", "tone-1")
        )
        assert (granted.json()["model"], base.is_error, other.is_error) == ("tone-0", True, True)
        shown = wasmllm("status", server.url, env=os.environ | {"WASMLLM_API_KEY": "key"}).stdout
        assert "adapters loaded: 1 (" in shown


def test_list_and_check_call_an_adapter_ready_only_if_it_fits(tmp_path):
    write_adapter(tiny_model("llama-head-dim"), tmp_path / "misfit")
    models = tables(tmp_path, 1) | {
        "misfit": {"base": "base", "adapter": "misfit"},
        "orphan": {"base": "gone", "adapter": "misfit"},
    }
    flag = f"--runtime-config-file={write_config(tmp_path, models)}"
    listed = {e["name"]: e for e in json.loads(wasmllm("models", "list", "--json", flag).stdout)}
    assert [entry["state"] for entry in listed.values()] == ["ready", "broken", "broken", "ready"]
    assert (listed["tone-0"]["base"], listed["tone-0"]["kind"]) == ("base", "generator")
    assert "no model named 'gone'" in listed["orphan"]["problem"]
    grants = 'ai_models = ["tone-0", "misfit"]'
    write_manifest(manifest := tmp_path / "spin.toml", grants, source=app_guest())
    checked = wasmllm("check", "-f", manifest, flag)
    assert "tone 0 é on base (native int8" in checked.stdout
    assert (checked.returncode, "the model that it was trained on" in checked.stderr) == (1, True)


def test_an_adapters_name_neither_removes_its_base_nor_takes_a_pull(tmp_path):
    base = copy_model("llama", tmp_path / "ai-models" / "base")
    file = write_config(tmp_path, {"tone": {"base": "base", "adapter": "tone"}})
    config = load_runtime_config(file, state_dir=tmp_path)
    with pytest.raises(ConfigError, match="is an adapter on 'base'"):
        inventory.remove(config, "tone")
    with pytest.raises(ConfigError, match="choose another `--name`"):
        inventory.destination(config, "owner/tone", None)
    assert base.exists()


def test_an_adapter_beside_the_weights_is_told_of_and_can_be_named(start, tmp_path, caplog):
    both = write_adapter(tiny_model(), copy_model("llama", tmp_path / "both"))
    models = {"both": both, "tuned": {"base": "both", "adapter": both}, "plain": tiny_model()}
    with caplog.at_level(logging.WARNING):
        backend = start(models)
        assert complete(backend, "plain") == complete(backend, "both") != complete(backend, "tuned")
    config = load_runtime_config(tmp_path / "runtime-config.toml")
    notice = inventory.describe(config, "both").notice
    assert "also holds a LoRA adapter" in notice
    assert notice in caplog.text


def test_an_adapter_has_its_bases_defaults_for_chats_unless_it_sets_its_own(tmp_path):
    models = {
        "base": {"thinking": True, "thinking_budget": 9, "prompt_format": "chat"},
        "tone": {"base": "base", "adapter": "x", "thinking": False},
    }
    tone = load_runtime_config(write_config(tmp_path, models)).model("tone")
    assert (tone.thinking, tone.thinking_budget, tone.prompt_format) == (False, 9, "chat")


@pytest.mark.parametrize(
    ("table", "more", "said"),
    [
        ({"base": "base"}, "", "go together"),
        ({"adapter": "x"}, "", "go together"),
        ({"base": "tone", "adapter": "x"}, "", "is an adapter itself"),
        ({"base": "base", "adapter": "x", "quantize": "int4"}, "", "`quantize` belongs to the"),
        ({"base": "base", "adapter": "x", "path": "y"}, "", "`path` belongs to the base"),
        ({"base": "far", "adapter": "x"}, "models.far.remote.url = 'http://a.invalid'", "remote"),
    ],
)
def test_a_table_that_makes_no_sense_is_refused(tmp_path, table, more, said):
    with pytest.raises(ConfigError, match=f"in `models.tone`.*{said}"):
        load_runtime_config(write_config(tmp_path, {"tone": table}, more))
