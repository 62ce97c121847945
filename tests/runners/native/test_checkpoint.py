"""What the native runner does not know, it must say."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny_models import tiny_model
from wasmllm.runners import native
from wasmllm.store.directory import read_directory

NORM = "model.norm.weight"


def uncovered(name, config=None, tensors=lambda tensors: tensors):
    directory = read_directory(tiny_model(name))
    changes = {"config": directory.config | (config or {}), "tensors": tensors(directory.tensors)}
    return native.uncovered(dataclasses.replace(directory, **changes))


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        ("llama", {"logit_softcapping": 30}, "logit_softcapping"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "mscale"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1."),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2."),
        ("llama", {"num_key_value_heads": 3}, "3 key heads"),
        ("llama", {"intermediate_size": 128}, "shape"),
        ("llama-biases", {"mlp_bias": False}, "down_proj.bias"),
        ("llama-tied", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"model_type": "gemma"}, "gemma"),
    ],
)
def test_an_unknown_setting_is_named(name, config, named):
    assert uncovered(name) is None
    assert named in uncovered(name, config)


def test_an_unknown_tensor_or_number_format_is_named():
    assert "gate.alpha" in uncovered("llama", tensors=lambda t: t | {"gate.alpha": t[NORM]})
    assert "F8_E4M3" in uncovered(
        "llama", tensors=lambda t: t | {NORM: dataclasses.replace(t[NORM], dtype="F8_E4M3")}
    )


def test_what_changes_nothing_is_let_through():
    leftovers = {"_name_or_path": "x", "pretraining_tp": 2, "unsloth_version": "1", "new": None}
    frequencies = "model.layers.0.self_attn.rotary_emb.inv_freq"
    assert uncovered("llama", leftovers, lambda t: t | {frequencies: t[NORM]}) is None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "1"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "factor", "rope_theta"]), inner)
    ),
)


@given(st.sampled_from(["llama", "mistral", "qwen2-window", "bert-reranker"]), st.data(), VALUES)
def test_no_value_of_any_key_raises(name, data, value):
    keys = read_directory(tiny_model(name)).config.keys() - {"architectures"}
    reason = uncovered(name, {data.draw(st.sampled_from(sorted(keys))): value})
    assert reason is None or "`" in reason or "heads" in reason
