"""Finding, placing and removing models by name."""

from dataclasses import replace

import pytest

from tests.support.gguf_files import converted
from tests.support.reference import load
from tests.support.tiny_models import RECIPES, built_once, copy_model, edit_json, tiny_model
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError, ErrorKind, InferenceError, ModelError, WasmllmError
from wasmllm.models import inventory
from wasmllm.store.catalog import Catalog, ModelSource

NOT_NAMES = ["", ".", "..", "../outside", "llama/chat", "/", "chat/", "chat\0", "x" * 5000]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    copy_model("llama", tmp_path / "models" / "llama" / "chat")
    copy_model("llama", tmp_path / "outside")

    def configure(text=""):
        file = tmp_path / "config.toml"
        file.write_text(f'llm_compute.models_dir = "models"\n{text}')
        return load_runtime_config(file)

    return configure


def test_names_come_from_the_config_and_two_levels_of_the_models_directory(configure, tmp_path):
    copy_model("bert", tmp_path / "models" / "modèle à 2")
    copy_model("bert", tmp_path / "models" / ".hidden")
    catalog = Catalog(configure('models.own.path = "outside"\nmodels.far.hub = "a/b"'))
    assert catalog.names() == ["chat", "far", "modèle à 2", "own"]
    assert catalog.locate("chat") == ModelSource(path=tmp_path / "models" / "llama" / "chat")
    assert catalog.locate("own") == ModelSource(path=tmp_path / "outside")
    assert catalog.locate("far") == ModelSource(hub="a/b")


def test_the_config_wins_and_then_the_top_level(configure, tmp_path):
    top = copy_model("bert", tmp_path / "models" / "chat")
    assert Catalog(configure('models.chat.dtype = "half"')).locate("chat").path == top
    assert Catalog(configure('models.chat.path = "outside"')).locate("chat").path.name == "outside"


def test_names_for_one_directory_give_one_source(configure, tmp_path):
    (tmp_path / "models" / "link").symlink_to(tmp_path / "outside")
    catalog = Catalog(configure('models.own.path = "models/../outside"'))
    assert catalog.locate("link") == catalog.locate("own")


@pytest.mark.parametrize("name", [*NOT_NAMES, "llama", "Chat", "acme/tiny"])
def test_a_name_is_never_a_path_or_a_repository(configure, tmp_path, name):
    config = configure()
    with pytest.raises(InferenceError) as refusal:
        Catalog(config).locate(name)
    assert refusal.value.kind is ErrorKind.UNKNOWN_MODEL
    assert len(refusal.value.message) < 400
    with pytest.raises(ModelError, match="there is no model named"):
        inventory.remove(config, name)
    assert (tmp_path / "outside").exists()
    assert (tmp_path / "models" / "llama" / "chat").exists()


@pytest.mark.parametrize("name", NOT_NAMES)
def test_a_pull_cannot_be_named_out_of_the_models_directory(configure, name):
    with pytest.raises(ConfigError, match="cannot name a model"):
        inventory.destination(configure(), "acme/tiny", name)


def test_where_a_pull_goes(configure, tmp_path):
    config = configure(
        'models.far.hub = "a/b"\nmodels.own.path = "outside"\nmodels.new.path = "models/new"'
    )
    download = ModelSource(hub="a/b").directory
    assert inventory.destination(config, "a/c@v2", None) == ("a/c@v2", "c", tmp_path / "models/c")
    assert inventory.destination(config, "far", None) == ("a/b", "far", download)
    assert inventory.destination(config, "a/b", None) == ("a/b", "far", download)
    assert inventory.destination(config, "a/c", "new")[2] == tmp_path / "models" / "new"
    for taken in ("far", "own"):
        with pytest.raises(ConfigError, match="already maps"):
            inventory.destination(config, "a/c", taken)


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ('models.own.path = "outside"', "own"),
        ('models.chat.path = "models/llama/chat"', "chat"),
        ('models.own.path = "models/llama/chat"', "chat"),
    ],
)
def test_remove_never_deletes_a_configured_path(configure, tmp_path, entry, name):
    with pytest.raises(ConfigError, match="never deletes"):
        inventory.remove(configure(entry), name)
    assert len(list(tmp_path.rglob("model.safetensors"))) == 2


def test_remove_does_not_follow_links(configure, tmp_path):
    (tmp_path / "models" / "link").symlink_to(tmp_path / "outside")
    inventory.remove(configure(), "link")
    assert not (tmp_path / "models" / "link").is_symlink()
    (tmp_path / "models" / "folder").symlink_to(tmp_path)
    with pytest.raises(WasmllmError, match="outside the models directory"):
        inventory.remove(configure(), "outside")
    assert (tmp_path / "outside" / "model.safetensors").exists()


def test_remove_frees_packed_weights_and_unfinished_pulls(configure, tmp_path):
    load(tmp_path / "models" / "llama" / "chat")
    assert list((tmp_path / "cache").rglob("*.bin"))
    inventory.remove(configure(), "chat")
    assert not list((tmp_path / "cache").rglob("*.bin"))
    unfinished = copy_model("llama", tmp_path / "models" / ".half.unfinished")
    inventory.remove(configure(), "half")
    assert not unfinished.exists()


def test_the_size_of_a_source():
    size = sum(file.stat().st_size for file in tiny_model("llama-sharded").glob("*.safetensors"))
    assert ModelSource(path=tiny_model("llama-sharded")).weight_bytes() == size
    assert ModelSource(path=tiny_model() / "missing").weight_bytes() == 0


def confirmed(config):
    entries = [inventory.describe(config, name) for name in Catalog(config).names()]
    return {entry.name: entry for entry in inventory.confirm(config, entries)}


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert-reranker", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "classifier"),
        ("llama", "config.json", {"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ("llama", "config.json", {"intermediate_size": 64}, "has the shape"),
        ("llama", "config.json", {"model_type": "unheard-of"}, "does not know"),
        ("llama", "generation_config.json", {"eos_token_id": "end"}, "must be a token id"),
        ("llama", "tokenizer.json", {"model": None}, "not a valid tokenizer"),
        ("gpt2", "config.json", {"n_layer": 3}, "lack"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "unknown pooling"),
    ],
)
def test_a_model_is_ready_only_if_it_will_load(configure, tmp_path, name, file, changes, message):
    path = copy_model(name, tmp_path / "models" / "it")
    assert confirmed(configure())["it"].state == "ready"
    edit_json(path / file, **changes)
    entry = confirmed(configure())["it"]
    with pytest.raises(ModelError, match=message) as failure:
        load(path)
    assert (entry.state, entry.runs_as, entry.problem) == ("broken", None, str(failure.value))


def test_a_classifier_with_two_labels_is_not_ready(configure, tmp_path):
    path = built_once(replace(RECIPES["bert-reranker"], config=RECIPES["bert"].config))
    entry = confirmed(configure(f'models.it.path = "{path}"'))["it"]
    assert entry.state == "broken"
    assert "classifies into 2 labels" in entry.problem


@pytest.mark.parametrize("name", ["mixtral", "t5", "mamba", "t5-encoder", "mpnet"])
def test_a_sound_model_passes_its_rehearsal_in_transformers(configure, name):
    config = configure(f'models.it = {{ path = "{tiny_model(name)}", dtype = "bfloat16" }}')
    assert confirmed(config)["it"].state == "ready"


def test_gguf_files_in_the_models_directory_answer_to_their_names(configure, tmp_path):
    converted().write(tmp_path / "models" / "small.gguf", lambda name: "Q4_0")
    converted().write(tmp_path / "models" / "parts.gguf", split_max_tensors=8)
    entries = confirmed(configure())
    assert {name: entry.state for name, entry in entries.items()} == dict.fromkeys(
        ["chat", "parts", "small"], "ready"
    )
    assert entries["small"].runs_as.endswith("Q4_0 as stored")
    assert entries["parts"].weight_bytes > 5 * entries["small"].weight_bytes
    inventory.remove(configure(), "parts")
    assert {path.name for path in (tmp_path / "models").iterdir()} == {"llama", "small.gguf"}


def test_the_parts_of_a_model_may_be_links_as_in_the_hubs_cache(configure, tmp_path):
    converted().write(tmp_path / "m.gguf", split_max_tensors=8)
    for number, part in enumerate(sorted(tmp_path.glob("m-*"))):
        part.symlink_to(part.rename(tmp_path / f"blob{number}"))
    assert confirmed(configure(f'models.it.path = "{part}"'))["it"].state == "ready"


def test_an_empty_hub_is_named(configure):
    entry = confirmed(configure('models.it.hub = ""'))["it"]
    assert (entry.state, entry.source) == ("broken", "")
    assert "`hub` is empty" in entry.problem
