"""Files with the habits of Ollama's converter, against the same models in llama.cpp's form."""

import base64

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import converted
from tests.support.reference import load
from wasmllm.inference import Chat, Message
from wasmllm.store.directory import read_directory
from wasmllm.store.gguf import ollama
from wasmllm.text.tokenizer import Tokenizer


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))


def without(contents, *parts):
    kept = (key for key in contents.metadata if not any(part in key for part in parts))
    contents.metadata = {key: contents.metadata[key] for key in kept}
    return contents


def described(file):
    directory = read_directory(file)
    return directory.config, {name: t.read().tobytes() for name, t in directory.tensors.items()}


@pytest.mark.parametrize(("context", "factor"), [(32768, 1.0), (131072, 8.0)])
def test_gemma_3_with_its_vision_tower_and_without_its_usual_settings(tmp_path, context, factor):
    usual = converted("gemma3")
    usual.metadata |= {"{arch}.context_length": context, "{arch}.rope.scaling.factor": factor}
    blob = without(converted("gemma3"), "rope", "epsilon", "chat_template")
    blob.metadata |= {"{arch}.context_length": context, "{arch}.rope.global.freq_base": 900.0}
    blob.metadata["{arch}.rope.local.freq_base"] = 40.0
    blob.tensors |= dict.fromkeys(("v.blk.0.attn_q.bias", "mm.x.weight"), np.ones(4, np.float32))
    config, tensors = described(blob.write(tmp_path / "sha256-01"))
    expected_config, expected = described(usual.write(tmp_path / "usual.gguf"))
    assert config.pop("rms_norm_eps") == pytest.approx(expected_config.pop("rms_norm_eps"))
    assert (config, tensors) == (expected_config, expected)


def test_gemma_3_gets_its_chat_format_and_each_listed_end(tmp_path):
    blob = without(converted("gemma3"), "epsilon", "chat_template", "bos_token")
    blob.metadata["tokenizer.ggml.eos_token_ids"] = [70, 71]
    model = load(blob.write(tmp_path / "sha256-01"))
    turns = {"system": "Be brief.", "user": "Hi", "assistant": "Hello"}.items()
    chat = Chat(tuple(Message(role, (text,)) for role, text in (*turns, ("user", "Bye"))))
    assert model.tokenizer.decode(model.prepare(chat).tokens) == (
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello"
        "<end_of_turn>\n<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
    assert {70, 71} < set(model.end_tokens)


def test_embeddinggemma_under_the_generators_name(tmp_path):
    usual, blob, dense = converted("embeddinggemma"), converted("embeddinggemma"), np.eye(128)[::-1]
    usual.tensors |= dict.fromkeys(("dense_2.weight", "dense_3.weight"), np.float32(dense))
    blob.tensors |= dict.fromkeys(("dense.0.weight", "dense.1.weight"), np.float32(dense))
    blob.tensors["norm.weight"] = blob.tensors.pop("output_norm.weight")
    blob.architecture = "gemma3"
    file = blob.write(tmp_path / "sha256-01")
    assert described(file) == described(usual.write(tmp_path / "usual.gguf"))
    assert len(read_directory(file).gguf.translation.projections) == 2


def test_llama_3_from_before_splittings_had_names(tmp_path, monkeypatch):
    monkeypatch.setattr(ollama, "_LLAMA_3_TOKENS", 512)
    monkeypatch.setattr(ollama, "_LLAMA_3_END", 1)
    blob = without(converted(), "ggml.pre")

    def words(name):
        splitter = Tokenizer(read_directory(blob.write(tmp_path / name))).raw.pre_tokenizer
        return [word for word, _ in splitter.pre_tokenize_str("I'LL")]

    assert words("another") == ["I", "'", "LL"]
    blob.metadata["tokenizer.ggml.tokens"][1] = "<|eot_id|>"
    blob.metadata["tokenizer.ggml.token_type"][1] = int(gguf.TokenType.CONTROL)
    assert words("llama-3") == ["I", "'LL"]


def test_a_normalisation_table_in_base64(tmp_path):
    table, blob = b"\0\4\0\0" + bytes(1024) + b"a\0", converted("xlm-roberta")
    blob.metadata["tokenizer.ggml.precompiled_charsmap"] = list(base64.b64encode(table).decode())
    vocabulary = read_directory(blob.write(tmp_path / "sha256-01")).gguf.vocabulary
    assert base64.b64encode(table).decode() in vocabulary.tokenizer_json()
