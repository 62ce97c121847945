import functools
import json

import pytest
import tokenizers
from hypothesis import given, strategies

from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.reference import load
from tests.support.tiny_models import copy_model, edit_json, tiny_model
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Text, Tokens
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer

LOSSLESS = ["llama", "llama-sentencepiece", "llama-sentencepiece-legacy"]
texts = strategies.lists(
    strategies.sampled_from(["<s>", "</s>", "<|im_end|>", "[SEP]", " ", "\n", "the", "歪🦙"])
    | strategies.text(strategies.characters(codec="utf-8", exclude_characters="▁"), max_size=6)
).map("".join)


@functools.cache
def tokenizer_of(name):
    return Tokenizer(read_directory(tiny_model(name)))


@pytest.mark.parametrize("name", LOSSLESS[1:])
def test_a_prompt_gets_one_bos(name):
    tokenizer = tokenizer_of(name)
    for prompt in ("Hello", "<s>Hello", "<s>[INST] Hello [/INST]", "<s>", ""):
        ids = tokenizer.encode(prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    assert tokenizer.encode("<s>a</s><s>b").count(1) == 2


def test_a_model_that_uses_no_bos_gets_none():
    assert tokenizer_of("llama").encode("<|im_start|><|im_start|>") == [1, 1]
    assert 1 not in tokenizer_of("llama").encode("Hello")


@pytest.mark.parametrize("name", LOSSLESS)
@given(text=texts)
def test_a_fragment_is_exactly_its_bytes(name, text):
    tokenizer = tokenizer_of(name)
    ids = tokenizer.encode_fragment(text)
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
    assert tokenizer.special_ids.isdisjoint(ids)


@pytest.mark.parametrize(("name", "text"), [("t5", "a</s>b"), ("bert", "a [SEP] b")])
def test_special_tokens_that_are_ordinary_pieces_too_stay_text(name, text):
    tokenizer = tokenizer_of(name)
    specials = tokenizer.special_ids - {tokenizer.named_id("unk_token")}
    assert not specials.isdisjoint(tokenizer.encode_each([text])[0])
    assert specials.isdisjoint(tokenizer.encode_fragment(text))


def test_making_fragments_leaves_prompts_as_they_were():
    tokenizer = Tokenizer(read_directory(tiny_model("llama-sentencepiece")))
    before = tokenizer.encode("the")
    assert tokenizer.encode_fragment("the") != before[1:] == tokenizer.encode_fragment(" the")
    assert tokenizer.encode("the") == before


def test_an_id_past_the_vocabulary_has_no_text():
    assert tokenizer_of("llama").token_bytes(520) == b""
    assert tokenizer_of("llama").decode([520]) == ""


@pytest.mark.parametrize("repository", [SMOL, MINILM])
def test_real_tokenizers_equal_transformers(repository):
    from transformers import AutoTokenizer

    ours = Tokenizer(read_directory(snapshot(repository)))
    theirs = AutoTokenizer.from_pretrained(snapshot(repository))
    for text in ("Hello, World!", "  naïve\r\n歪🦙 12345", "a<|im_end|>b [SEP] c", "word " * 300):
        assert ours.encode(text) == theirs(text)["input_ids"]


def test_padding_and_truncation_baked_into_the_file_are_dropped(tmp_path):
    file = copy_model("llama", tmp_path / "model") / "tokenizer.json"
    baked = tokenizers.Tokenizer.from_file(str(file))
    baked.enable_padding(length=64)
    baked.enable_truncation(4)
    baked.save(str(file))
    text = "The ferry left the harbour at seven."
    assert Tokenizer(read_directory(file.parent)).encode(text) == tokenizer_of("llama").encode(text)


def test_a_token_is_special_if_any_file_says_so(tmp_path):
    directory = copy_model("llama", tmp_path / "model")
    data = json.loads((directory / "tokenizer.json").read_text())
    added = [{**token, "special": False} for token in data["added_tokens"]]
    edit_json(directory / "tokenizer.json", added_tokens=added)
    declared = {"512": {"content": "<|new|>", "special": True}}
    edit_json(directory / "tokenizer_config.json", added_tokens_decoder=declared)
    tokenizer = Tokenizer(read_directory(directory))
    assert tokenizer.special_ids == {0, 1, 2, 512}
    assert tokenizer.encode("<|new|>") == [512]


def test_older_tokenizer_files_are_converted(tmp_path):
    directory = copy_model("gpt2", tmp_path / "model")
    tokenizer_of("gpt2").raw.model.save(str(directory))
    (directory / "tokenizer.json").unlink()
    edit_json(directory / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    text = "The ferry<|im_end|> left"
    assert Tokenizer(read_directory(directory)).encode(text) == tokenizer_of("gpt2").encode(text)


def test_every_end_token_of_every_file_counts(tmp_path):
    directory = copy_model("llama", tmp_path / "model")
    edit_json(directory / "config.json", eos_token_id=[10, 11])
    edit_json(directory / "generation_config.json", eos_token_id=[11, 12, 99_999])
    assert load(directory).end_tokens == {2, 10, 11, 12}


@pytest.mark.parametrize(
    ("prompt", "kind"),
    [
        (Text(""), ErrorKind.INVALID_INPUT),
        (Text("half a pair: \ud83e"), ErrorKind.INVALID_INPUT),
        (Tokens(()), ErrorKind.INVALID_INPUT),
        (Tokens((5, 512)), ErrorKind.INVALID_INPUT),
        (Tokens((-1, 5)), ErrorKind.INVALID_INPUT),
        (Text("a" * (1 << 21)), ErrorKind.TOO_LONG),
    ],
)
def test_a_prompt_that_cannot_run_is_refused(prompt, kind):
    with pytest.raises(InferenceError) as refusal:
        load(tiny_model()).prepare(prompt)
    assert refusal.value.kind is kind
