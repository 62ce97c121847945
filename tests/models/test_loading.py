"""Directories as people have them, and what `auto` resolves to."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, strategies

from tests.support.reference import load, random_tokens, run_together
from tests.support.tiny_models import copy_model, edit_json, tiny_model
from wasmllm.config.models import Precision
from wasmllm.errors import ModelError
from wasmllm.runners import native
from wasmllm.runners.choice import choose
from wasmllm.store.directory import read_directory
from wasmllm.store.weights import INDEX, SINGLE, read_header

both_runners = pytest.mark.parametrize("dtype", ["auto", "float32"])


def logits(path, **precision):
    return run_together(load(path, **precision).runner, [random_tokens(20)])[0]


def assert_same(actual, expected):
    """BLAS rounds differently as the weights' alignment in their file changes."""
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def without_tensor(path, name):
    tensors = safetensors.numpy.load_file(path / SINGLE)
    del tensors[name]
    safetensors.numpy.save_file(tensors, path / SINGLE)


def dangling(file):
    file.unlink()
    file.symlink_to("../blobs/gone")


def config(**changes):
    return lambda path: edit_json(path / "config.json", **changes)


@both_runners
def test_shards_equal_the_single_file_and_each_is_listed_once(dtype):
    sharded = tiny_model("llama-sharded")
    assert read_directory(sharded).weight_files == tuple(sorted(sharded.glob("*.safetensors")))
    assert_same(logits(sharded, dtype=dtype), logits(tiny_model(), dtype=dtype))


@both_runners
def test_a_hub_cache_folder_of_links(tmp_path, dtype):
    snapshot = tmp_path / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    for file in tiny_model().iterdir():
        (snapshot / file.name).symlink_to(file)
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("abc123")
    for path in (snapshot, tmp_path):
        assert_same(logits(path, dtype=dtype), logits(tiny_model(), dtype=dtype))


@both_runners
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_in_a_folder_with_accents(tmp_path, dtype, encoding):
    path = copy_model("llama-sharded", tmp_path / "mes modèles (1)")
    for file in path.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    before = sorted(path.iterdir())
    assert_same(logits(path, dtype=dtype), logits(tiny_model(), dtype=dtype))
    assert sorted(path.iterdir()) == before


@both_runners
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / SINGLE).unlink(), f"has no {SINGLE}.*pull"),
        (lambda path: os.truncate(path / SINGLE, 50_000), rf"{SINGLE} is cut short \(50,000 of"),
        (lambda path: (path / SINGLE).write_text("<html>"), f"{SINGLE} is damaged"),
        (lambda path: dangling(path / SINGLE), f"cannot read .*{SINGLE}"),
        (lambda path: (path / SINGLE).write_text("version https://git-lfs.x"), "git lfs pull"),
        (lambda path: (path / SINGLE).rename(path / "pytorch_model.bin"), r"\.bin is a pickle"),
        (lambda path: (path / SINGLE).rename(path / "q4.gguf"), r"q4\.gguf .* not a GGUF file"),
        (lambda path: (path / SINGLE).rename(path / "x.safetensors"), f"rename it to {SINGLE}"),
        (lambda path: (path / "config.json").unlink(), r"has no config\.json"),
        (lambda path: (path / "config.json").write_text("{"), r"config\.json is not valid JSON"),
        (lambda path: (path / "config.json").write_text("[]"), "should hold a JSON object"),
        (lambda path: (path / "tokenizer.json").unlink(), r"has no tokenizer\.json"),
        (lambda path: (path / "tokenizer.json").write_text("{}"), "is not a valid tokenizer"),
        (lambda path: dangling(path / "generation_config.json"), "cannot read .*generation_config"),
        (lambda path: without_tensor(path, "model.norm.weight"), r"lack `model\.norm\.weight`"),
        (lambda path: without_tensor(path, "lm_head.weight"), r"lack `lm_head\.weight`"),
        (config(num_hidden_layers=3), r"lack `model\.layers\.2\..* and 8 more"),
        (config(num_hidden_layers=1), r"`model\.layers\.1\..*no place"),
        (config(intermediate_size=64), r"has the shape \[128, 256\].*calls for \[128, 64\]"),
        (config(model_type=None), "names no `model_type`"),
        (config(model_type="novel"), "'novel', which transformers .* does not know"),
        (config(model_type="vit"), "no generator of text"),
        (config(num_attention_heads="four"), "num_attention_heads"),
        (config(hidden_act="SILU"), "check `hidden_act`"),
        (config(eos_token_id="</s>"), "eos_token_id"),
        (config(quantization_config={"quant_method": "gptq"}), "already quantised"),
    ],
)
def test_a_broken_model_gives_one_line_that_names_the_fault(tmp_path, damage, message, dtype):
    path = copy_model("llama", tmp_path / "model")
    damage(path)
    with pytest.raises(ModelError, match=message) as refusal:
        load(path, dtype=dtype)
    assert "\n" not in str(refusal.value)


def test_a_missing_directory_and_a_file_in_its_place(tmp_path):
    with pytest.raises(ModelError, match="there is no model directory"):
        load(tmp_path / "missing")
    with pytest.raises(ModelError, match="is a file"):
        load(tiny_model() / SINGLE)


def test_a_missing_shard_is_named_and_none_may_lie_outside(tmp_path):
    path = copy_model("llama-sharded", tmp_path / "model")
    shard = sorted(path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        load(path)
    for name in (str(tiny_model() / SINGLE), f"../{SINGLE}", "pytorch_model.bin"):
        edit_json(path / INDEX, weight_map={"lm_head.weight": name})
        with pytest.raises(ModelError, match="in its directory"):
            load(path)


@given(position=strategies.integers(0, 400), patch=strategies.binary(min_size=1, max_size=4))
def test_a_damaged_header_is_refused_or_stays_within_its_file(tmp_path_factory, position, patch):
    data = safetensors.numpy.save({name: np.ones((3, 4), np.float32) for name in "abcde"})
    file = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    file.write_bytes(data[:position] + patch + data[position + len(patch) :])
    try:
        tensors = read_header(file)
    except ModelError:
        return
    for tensor in tensors.values():
        assert tensor.dtype != "F32" or tensor.read().shape == tensor.shape


@pytest.mark.parametrize("model_type", ["llama", "novel"])
def test_nothing_that_a_model_holds_or_names_is_run(tmp_path, model_type):
    path, evidence = copy_model("llama", tmp_path / "model"), tmp_path / "ran"
    (path / "own.py").write_text(f"open({str(evidence)!r}, 'w')")
    (path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "missing"}))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    changes = {"auto_map": classes, "transformers_weights": "own.py", "model_type": model_type}
    edit_json(path / "config.json", **changes, attn_implementation="no such kernel")
    if model_type == "llama":
        expected = logits(tiny_model(), dtype="float32")
        assert_same(logits(path, dtype="float32"), expected)
    else:
        with pytest.raises(ModelError, match="own code is never run"):
            load(path)
    assert not evidence.exists()


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("llama", {}, r"native int8 on cpu \(.+\), float16 KV"),
        ("llama", {"quantize": "int4", "kv_cache_dtype": "int8"}, "native int4 .*, int8 KV"),
        ("llama", {"quantize": "int8", "dtype": "float32"}, "native int8 .*"),
        ("llama", {"quantize": "int8", "device": "auto"}, "native int8 .*"),
        ("llama-bfloat16", {"quantize": "none"}, "transformers float32 on cpu"),
        ("llama", {"dtype": "bfloat16"}, "transformers bfloat16 on cpu"),
        ("llama-bfloat16", {"device": "cuda:1"}, "transformers bfloat16 on cuda:1"),
        ("llama-float16", {"device": "mps"}, "transformers float16 on mps"),
        ("gpt2", {}, "transformers float32 on cpu"),
        ("bert", {"kv_cache_dtype": "int8"}, r"native int8 on cpu \(.+\)"),
        ("bert", {"device": "cuda"}, "transformers float32 on cuda"),
        ("t5-encoder", {"kv_cache_dtype": "int8"}, "transformers float32 on cpu"),
    ],
)
def test_what_settings_resolve_to(name, precision, expected):
    choice = choose(read_directory(tiny_model(name)), Precision(**{"device": "cpu", **precision}))
    assert re.fullmatch(expected, str(choice))


@pytest.mark.parametrize(
    ("name", "precision", "message"),
    [
        ("gpt2", {"quantize": "int8"}, '"int8"` needs the native runner, but .*gpt2'),
        ("llama", {"quantize": "int4", "device": "cuda"}, "is not the CPU"),
        ("llama", {"quantize": "int8", "dtype": "float16"}, "computes in float32"),
        ("llama", {"kv_cache_dtype": "int8", "dtype": "float32"}, "kv_cache_dtype.*native"),
        ("llama", {"device": "gpu"}, 'cannot use `device = "gpu"`'),
        ("llama", {"device": "cuda:99"}, 'cannot use `device = "cuda:99"`'),
        ("llama", {"device": "meta"}, 'cannot use `device = "meta"`'),
    ],
)
def test_settings_that_cannot_be_honoured_are_an_error(name, precision, message):
    with pytest.raises(ModelError, match=message):
        load(tiny_model(name), **precision)


@pytest.mark.parametrize("quantize", ["auto", "int4"])
def test_without_kernels_torch_takes_over_with_a_warning(monkeypatch, caplog, quantize):
    monkeypatch.setattr(native, "unavailable", lambda: "the kernels were not compiled")
    actual = logits(tiny_model(), quantize=quantize)
    assert "through torch" in caplog.text
    assert "the kernels were not compiled" in caplog.text
    assert_same(actual, logits(tiny_model(), dtype="float32"))


def test_the_native_path_imports_nothing_heavy(tmp_path):
    program = f"""
import sys
from pathlib import Path
from tests.support.reference import load
from wasmllm.inference import Chat, Message, Text

generator, encoder = load(Path({str(tiny_model())!r})), load(Path({str(tiny_model("bert"))!r}))
generator.prepare(Text("Hello"))
encoder.forward([encoder.prepare(["Hello"])[0][0]])
assert "jinja2" not in sys.modules
generator.prepare(Chat((Message("user", ("Hello",)),)))
print(*{{"torch", "transformers", "huggingface_hub", "PIL"}} & set(sys.modules))
"""
    environment = os.environ | {"WASMLLM_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == []
