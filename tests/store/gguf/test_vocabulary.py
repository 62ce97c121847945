"""A converted vocabulary against the tokenizer that it was made from."""

import json

import pytest

from benchmarks.inputs import PROSE
from tests.support.gguf_files import AWKWARD_TEXTS, converted, original, vocabulary
from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.tiny_models import tiny_model
from wasmllm.errors import ModelError
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer


def tokenizer_with(tmp_path, metadata):
    contents = converted()
    others = {k: v for k, v in contents.metadata.items() if not k.startswith("tokenizer.")}
    contents.metadata = others | metadata
    return Tokenizer(read_directory(contents.write(tmp_path / "model.gguf")))


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (lambda: snapshot(SMOL), {"tokenizer.ggml.pre": "smollm"}),
        (lambda: snapshot(MINILM), {}),
        (lambda: tiny_model("llama"), {}),
        (lambda: tiny_model("llama-sentencepiece-legacy"), {}),
        (lambda: tiny_model("bert"), {}),
    ],
    ids=["SmolLM2", "MiniLM", "byte-level", "sentencepiece", "cased-wordpiece"],
)
def test_ids_and_text_are_the_originals(tmp_path, source, changes):
    ours = tokenizer_with(tmp_path, vocabulary(source()) | changes)
    theirs = Tokenizer(read_directory(source()))
    for text in AWKWARD_TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.encode_fragment(text) == theirs.encode_fragment(text), text
        assert ours.decode(ids) == theirs.decode(ids), text
    assert ours.control_tokens == theirs.control_tokens


def test_pieces_without_scores_are_joined_in_their_order(tmp_path):
    source = tiny_model("llama-sentencepiece-legacy")
    metadata = vocabulary(source)
    metadata["tokenizer.ggml.scores"] = [-1000.0] * len(metadata["tokenizer.ggml.tokens"])
    ours, theirs = tokenizer_with(tmp_path, metadata), Tokenizer(read_directory(source))
    for text in (*AWKWARD_TEXTS, *PROSE.splitlines()):
        assert ours.encode(text) == theirs.encode(text), text


def test_merges_over_characters_with_marked_spaces(tmp_path):
    source = tiny_model("llama-sentencepiece-legacy")
    merges = json.loads((source / "tokenizer.json").read_bytes())["model"]["merges"]
    changes = {
        "model": "gpt2",
        "pre": "granite-embed-multi-311m",
        "merges": [*map(" ".join, merges)],
    }
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    ours = tokenizer_with(tmp_path, vocabulary(source) | changes)
    theirs = Tokenizer(read_directory(source))
    for text in (text for text in AWKWARD_TEXTS if "\n" not in text):
        assert ours.encode_fragment(text) == theirs.encode_fragment(text), text
        assert ours.decode(ours.encode_fragment(text)) == text.replace("▁", " ")


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_a_pair_is_framed_as_in_the_original(tmp_path, name):
    paths = converted(name).write(tmp_path / "model.gguf"), original(name)
    ours, theirs = (Tokenizer(read_directory(p)).raw.encode("the town", "a ship") for p in paths)
    assert (ours.ids, ours.type_ids) == (theirs.ids, theirs.type_ids)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("llama", "model", "rwkv", "needs the tokenizer `rwkv`"),
        ("llama", "pre", "newer", "needs the pre-tokenizer `newer`"),
        ("llama", "token_type", [1, 1], "a finite number for each token"),
        ("llama", "merges", ["a"], "vocabulary in .* is not a valid tokenizer"),
        ("mistral", "tokens", ["a" * 2000], "of 1 to 1024 characters"),
        ("mistral", "scores", [float("nan")] * 512, "a finite number for each token"),
        ("xlm-roberta", "precompiled_charsmap", b"\0\4\0\0" + b"\x7f" * 1025, "a whole table"),
        ("xlm-roberta", "precompiled_charsmap", b"\xff" * 9, "a whole table"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_honoured_is_named(tmp_path, name, key, value, message):
    with pytest.raises(ModelError, match=message):
        tokenizer_with(tmp_path, vocabulary(original(name)) | {f"tokenizer.ggml.{key}": value})
