import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.adapters import peft_adapter, write_adapter
from tests.support.tiny_models import VOCABULARY_SIZE, edit_json, tiny_model
from wasmllm.errors import ModelError
from wasmllm.store import adapter as adapters
from wasmllm.store.adapter import adapter_version, read_adapter
from wasmllm.store.directory import read_directory

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE = "base_model.model.model.embed_tokens"


def read(path, base="llama"):
    return read_adapter(path, read_directory(tiny_model(base)))


@pytest.fixture
def folder(tmp_path):
    return write_adapter(tiny_model("llama"), tmp_path / "un café noir")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "`use_dora`"),
        ({"lora_bias": True}, "`lora_bias`"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"trainable_token_indices": [5]}, "`trainable_token_indices`"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "`layer_replication`"),
        ({"init_lora_weights": "pissa"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "changes the base's weights"),
        ({"alora_invocation_tokens": [7], "task_type": "CAUSAL_LM"}, "`alora_invocation_tokens`"),
        ({"bias": "all"}, r"\.bias`"),
    ],
)
def test_what_peft_saves_and_we_cannot_apply_is_named(tmp_path, config, named):
    peft_adapter(tiny_model("llama-biases"), tmp_path, **config)
    with pytest.raises(ModelError, match=f"{named}.*merge_and_unload"):
        read(tmp_path, "llama-biases")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "'IA3', not LORA"),
        ({"a_later_variant": {"on": True}}, "`a_later_variant`"),
        ({"r": 4}, "of the rank 4"),
        ({"r": 0}, r"\$\.r"),
        ({"r": 10**9}, r"\$\.r"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj(": 1}}, "the pattern 'q_proj\\('"),
        ({"alpha_pattern": {"((.|..)+)+\\3\\d\\d\\d": 1}}, "timed out"),
        ({"alpha_pattern": {f"unused_{number}": 1 for number in range(20_000)}}, "timed out"),
        ({"_padding": "x" * adapters.MAX_CONFIG_BYTES}, "over 1 MiB"),
    ],
)
def test_a_bad_config_is_named(folder, monkeypatch, changes, named):
    monkeypatch.setattr(adapters, "PATTERN_SECONDS", 0.05)
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=named):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "needs two matrices"),
        ({f"{QUERY}.lora_A.weight": np.zeros((), "f4")}, "needs two matrices"),
        ({f"{QUERY}.lora_A.weight": np.zeros((8, 128), "i1")}, "not floating-point"),
        ({f"{QUERY}.lora_A.weight": np.zeros((8, 96), "f4")}, r"\[128, 96\].*\[128, 128\]"),
        (
            {
                f"{QUERY.replace('.0.', '.7.')}.lora_A.weight": np.zeros((8, 128), "f4"),
                f"{QUERY.replace('.0.', '.7.')}.lora_B.weight": np.zeros((128, 8), "f4"),
            },
            "`layers.7.self_attn.q_proj`, which its base does not have",
        ),
        (
            {
                f"{TABLE}.lora_A.weight": np.zeros((8, 128), "f4"),
                f"{TABLE}.lora_B.weight": np.zeros((VOCABULARY_SIZE, 8), "f4"),
            },
            "`embed_tokens`, as a matrix, and its base has a table",
        ),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, changes, named):
    tensors = load_file(file := folder / "adapter_model.safetensors") | changes
    save_file({name: values for name, values in tensors.items() if values is not None}, file)
    with pytest.raises(ModelError, match=named):
        read(folder)


def test_files_that_are_missing_cut_short_or_pickled(folder):
    file = folder / "adapter_model.safetensors"
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(ModelError, match="cut short"):
        read(folder)
    save_file({}, file)
    with pytest.raises(ModelError, match="holds no weights"):
        read(folder)
    file.rename(folder / "adapter_model.bin")
    with pytest.raises(ModelError, match="is a pickle"):
        read(folder)
    shutil.rmtree(folder)
    with pytest.raises(ModelError, match="set `adapter` to a folder"):
        read(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_and_other_tools_write_it(folder, encoding):
    expected = read(folder).layers
    config = {"r": 8.0, "lora_alpha": 8, "rank_pattern": None, "use_dora": False, "later": None}
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (folder / "adapter_config.json").write_bytes(text.encode(encoding))
    assert read(folder).layers == expected


def test_the_version_changes_with_either_file_even_if_its_time_is_kept(folder, tmp_path):
    other = write_adapter(tiny_model("llama"), tmp_path / "other", seed=1, lora_alpha=9)
    versions = {adapter_version(folder), adapter_version(folder)}
    for file in folder.iterdir():
        before = file.stat()
        shutil.copy(other / file.name, file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        versions.add(adapter_version(folder))
    assert len(versions) == 3


def test_an_adapter_alone_is_not_taken_for_a_model(folder):
    with pytest.raises(ModelError, match=r"is a LoRA adapter.*`adapter`.*`base`"):
        read_directory(folder)
