import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from tests.support.fake_hub import REPOSITORY, serve_hub
from tests.support.gguf_files import converted
from tests.support.hub import MINILM, snapshot
from tests.support.tiny_models import tiny_model
from wasmllm.config.models import Precision
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import ModelError
from wasmllm.models.loading import load_model
from wasmllm.store.catalog import RECEIPT, Catalog, ModelSource
from wasmllm.store.directory import read_directory
from wasmllm.store.hub import pull

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    with serve_hub(tiny_model(getattr(request, "param", "llama"))) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
        monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
        yield hub


@pytest.fixture
def target(tmp_path):
    return tmp_path / "ai-models" / "tiny"


def contents(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != RECEIPT]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def visible(target):
    return Catalog(RuntimeConfig(state_dir=target.parent.parent)).names()


def cut_weights_at(limit):
    return lambda name, start, body: body[: max(0, limit - start)] if name == WEIGHTS else body


@pytest.mark.parametrize("hub", ["llama", "llama-sharded", "bert"], indirect=True)
def test_only_the_needed_files_are_fetched_and_each_once(hub, target):
    needed = dict(hub.files)
    unneeded = ["pytorch_model.bin", "consolidated.safetensors", "modeling.py", "vocab.json"]
    unneeded += ["onnx/config.json", "onnx/model.safetensors", "../config.json", "README.md"]
    hub.files |= dict.fromkeys(unneeded, b"unneeded")
    reports = []
    pull(REPOSITORY, target, lambda *report: reports.append(report))
    assert contents(target) == needed
    assert sorted(hub.downloads) == [(name, 0) for name in sorted(needed)]
    total = sum(map(len, needed.values()))
    assert reports == sorted(reports)
    assert reports[-1] == (total, total)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_an_interrupted_pull_shows_no_model_and_goes_on_where_it_stopped(
    hub, target, honours_ranges
):
    hub.tamper = cut_weights_at(100_000)
    with pytest.raises(ModelError, match=rf"cannot download {WEIGHTS}.*try again"):
        pull(REPOSITORY, target)
    assert visible(target) == []
    hub.tamper, hub.honours_ranges = cut_weights_at(1 << 30), honours_ranges
    hub.downloads.clear()
    pull(REPOSITORY, target)
    assert hub.downloads == [(WEIGHTS, 100_000 if honours_ranges else 0)]
    assert contents(target) == hub.files
    assert visible(target) == ["tiny"]


def test_a_connection_that_keeps_dropping_still_gets_there(hub, target):
    hub.tamper = lambda name, start, body: body[:200_000]
    pull(REPOSITORY, target)
    assert contents(target) == hub.files


@pytest.mark.parametrize("damaged", [WEIGHTS, "tokenizer.json"])
def test_a_file_with_the_wrong_digest_is_refused(hub, target, damaged):
    hub.tamper = lambda name, start, body: body[::-1] if name == damaged else body
    with pytest.raises(ModelError, match=f"{damaged} of {REPOSITORY} arrived damaged"):
        pull(REPOSITORY, target)
    assert visible(target) == []


def test_pulling_again_touches_nothing(hub, target):
    pull(REPOSITORY, target)
    before = (target / WEIGHTS).stat().st_ctime_ns
    hub.downloads.clear()
    pull(REPOSITORY, target)
    assert hub.downloads == []
    assert (target / WEIGHTS).stat().st_ctime_ns == before


def test_pulling_again_repairs_and_updates_and_keeps_the_users_files(hub, target):
    pull(REPOSITORY, target)
    (target / "notes.txt").write_text("mine")
    os.truncate(target / "tokenizer.json", 10)
    hub.files["config.json"] += b"\n"
    del hub.files["generation_config.json"]
    hub.downloads.clear()
    pull(REPOSITORY, target)
    assert sorted(hub.downloads) == [("config.json", 0), ("tokenizer.json", 0)]
    assert contents(target) == {**hub.files, "notes.txt": b"mine"}


def test_a_failed_update_leaves_the_old_model(hub, target):
    pull(REPOSITORY, target)
    old = contents(target)
    hub.files[WEIGHTS] = hub.files[WEIGHTS][:-4] + bytes(4)
    hub.tamper = cut_weights_at(1000)
    with pytest.raises(ModelError):
        pull(REPOSITORY, target)
    assert contents(target) == old


def test_another_model_is_never_overwritten(hub, target):
    target.mkdir(parents=True)
    (target / "config.json").write_text("{}")
    with pytest.raises(ModelError, match="already holds another model"):
        pull(REPOSITORY, target)
    assert contents(target) == {"config.json": b"{}"}


def test_a_repository_without_safetensors_is_refused_before_any_download(hub, target):
    hub.files["pytorch_model.bin"] = hub.files.pop(WEIGHTS)
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        pull(REPOSITORY, target)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("repository", "message"), [("acme/other", "HTTP 404.*HF_TOKEN"), ("a/b/c", "owner/name")]
)
def test_a_wrong_repository_says_so(hub, target, repository, message):
    with pytest.raises(ModelError, match=message):
        pull(repository, target)


def test_pulls_at_the_same_moment_download_once(hub, target):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: pull(REPOSITORY, target), range(3)))
    assert len(hub.downloads) == len(hub.files)


def test_a_hub_source_downloads_on_first_load_and_never_asks_again(hub, monkeypatch):
    source = ModelSource(hub=REPOSITORY)
    assert (source.awaits_download, source.weight_bytes()) == (True, 0)
    load_model(source, Precision(device="cpu"), 1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model(source, Precision(device="cpu"), 1).context_length == 512
    assert source.weight_bytes() == len(hub.files[WEIGHTS])


@pytest.mark.parametrize("offline", [False, True])
def test_a_real_repository(target, monkeypatch, offline):
    cached = snapshot(MINILM)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    pull(MINILM, target)
    assert read_directory(target).kind == "embedder"
    assert json.loads((target / RECEIPT).read_text())["revision"] == cached.name
    assert (target / "1_Pooling" / "config.json").exists()
    assert not (target / "vocab.txt").exists()


@pytest.fixture
def quantised(hub, tmp_path):
    """A repository as they are published: many types, some in parts, and a vision tower."""
    (folder := tmp_path / "published").mkdir()
    converted().write(folder / "Tiny-Q8_0.gguf", lambda name: "Q8_0", split_max_tensors=12)
    hub.files = {f"Q8_0/{file.name}": file.read_bytes() for file in folder.iterdir()}
    usual = converted().write(folder / "usual").read_bytes()
    hub.files |= {"Tiny-Q4_K_M.gguf": usual, "Tiny.f16.gguf": usual + b"\0", "config.json": b"{}"}
    others = "Tiny-Q4_K_S", "Tiny-IQ4_K_M", "Tiny-bf16", "mmproj-Tiny-f16", "Tiny-Q2_K", "UD-Q2_K"
    hub.files |= {f"{name}.gguf": b"other" for name in others}
    return hub


def test_a_tag_chooses_one_gguf_model_and_another_tag_replaces_it(quantised, target):
    for tag, expected in (
        ("", ["Tiny-Q4_K_M.gguf"]),
        (":q8_0", [f"Tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]),
        (":F16", ["Tiny.f16.gguf"]),
        (":Tiny-Q4_K_M.gguf", ["Tiny-Q4_K_M.gguf"]),
    ):
        quantised.downloads.clear()
        for _ in range(2):
            pull(REPOSITORY + tag, target)
        assert sorted(contents(target)) == expected
        assert len(quantised.downloads) == len(expected)
        assert read_directory(target).model_type == "llama"


@pytest.mark.parametrize(
    ("tag", "message"), [("Q4_K", "no GGUF models .*Tiny-Q4_K_S"), ("Q2_K", "2 GGUF .*UD-Q2_K")]
)
def test_a_tag_that_names_no_one_model_gets_the_choices(quantised, target, tag, message):
    with pytest.raises(ModelError, match=message):
        pull(f"{REPOSITORY}:{tag}", target)
    assert quantised.downloads == []


def test_a_hub_source_may_have_a_tag(quantised):
    model = load_model(ModelSource(hub=f"{REPOSITORY}:Q8_0"), Precision(device="cpu"), 1)
    assert model.description.endswith("Q8_0 as stored")
