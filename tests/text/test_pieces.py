"""A text in pieces has the tokens that the library gives it whole."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import Driver, load, request
from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.stand_ins import tokenizer_of
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizers import CORPUS
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Message
from wasmllm.store.directory import read_directory
from wasmllm.text import pieces
from wasmllm.text.tokenizer import Tokenizer

PROSE = " ".join(CORPUS)
ODD = [
    "<s>",
    "<|im_end|>",
    "[SEP]",
    " ",
    "\n",
    "a",
    "ab",
    "7",
    "歪",
    "🦙",
    "e\u0301",
    "'s",
    "İ",
    ".",
]
runs = st.builds(str.__mul__, st.sampled_from(ODD), st.sampled_from([1, 2, 3, 150, 401]))
texts = st.lists(runs | st.sampled_from(CORPUS), min_size=5, max_size=25).map("".join)


@pytest.fixture(scope="module", autouse=True)
def _small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_CHARACTERS", 200)
        patch.setattr(pieces, "OVERLAP_CHARACTERS", 100)
        yield


@pytest.fixture(
    scope="module",
    params=["llama", "llama-sentencepiece", "llama-sentencepiece-legacy", "t5", SMOL, MINILM],
)
def tokenizer(request):
    name = request.param
    return Tokenizer(read_directory(snapshot(name))) if "/" in name else tokenizer_of(name)


@settings(max_examples=40)
@given(text=texts)
def test_pieces_join_to_the_whole(tokenizer, text):
    text += PROSE
    parts = list(tokenizer.pieces(text, pieces.ANY_TEXT, add_special_tokens=True))
    assert [id for part in parts for id in part.ids] == tokenizer.raw.encode(text).ids
    parts = list(tokenizer.pieces(text, pieces.ANY_TEXT, add_special_tokens=False))
    whole = tokenizer.raw.encode(text, add_special_tokens=False)
    assert [span for part in parts for span in part.offsets] == whole.offsets


def test_prose_is_never_held_whole(tokenizer):
    parts = list(tokenizer.pieces(PROSE * 9, pieces.ANY_TEXT, add_special_tokens=False))
    assert max(len(part.encoding) for part in parts) < 500


@pytest.mark.parametrize("as_chat", [False, True])
def test_an_overlong_prompt_is_read_no_further_than_its_limit(monkeypatch, as_chat):
    driver, read, around = Driver(load(tiny_model())), [], pieces._around
    monkeypatch.setattr(pieces, "_around", lambda *given: read.append(given[2]) or around(*given))
    prompt = Chat((Message("user", (PROSE * 50,)),)) if as_chat else PROSE * 50
    with pytest.raises(InferenceError, match=r"over 400 tokens.*`max_input_tokens`") as refusal:
        driver.run(request(prompt))
    assert (refusal.value.kind, max(read) < 2000) == (ErrorKind.TOO_LONG, True)


@pytest.mark.parametrize("length", [350, 351, 352])
def test_a_run_of_digits_of_any_kind_is_counted_from_its_start(length):
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({"²": 0, "1": 1, "11": 2}, [("1", "1")]))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    text = "²" * length + "1" * 6
    parts = pieces.in_pieces(text, raw.encode, pieces.ANY_LETTER, pieces.ANY_TEXT)
    assert [id for part in parts for id in part.ids] == raw.encode(text).ids
