import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import Driver, request
from tests.support.stand_ins import VOCABULARY, reciting, tokenizer_of
from wasmllm.engine.detokenizer import Detokenizer
from wasmllm.engine.stops import StopFinder
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import FinishReason, Tokens, Usage

STYLES = ["llama", "llama-sentencepiece", "llama-sentencepiece-legacy", "t5"]
WORD = Tokens((300,))


def recite(script, name="llama", **options):
    driver = Driver(reciting(script, name))
    number = driver.submit(request(WORD, temperature=0, **options))
    driver.finish()
    return driver.result(number), [chunk.text for chunk in driver.chunks[number]]


@pytest.mark.parametrize("name", STYLES)
@given(data=st.data())
def test_streamed_pieces_join_to_the_whole_decoding(name, data):
    tokenizer = tokenizer_of(name)
    parts = st.one_of(
        st.lists(st.integers(0, VOCABULARY + 3), max_size=3),
        st.sampled_from(["歪🦙", " the", " ", "\n", "é", "\ufffd"]).map(tokenizer.encode_fragment),
    )
    tokens = [token for part in data.draw(st.lists(parts)) for token in part]
    detokenizer, text = Detokenizer(tokenizer, continues_text=False), ""
    for count, token in enumerate(tokens, 1):
        text += detokenizer.push(token)
        assert text + detokenizer.pending == tokenizer.decode(tokens[:count])


@pytest.mark.parametrize("name", STYLES[:3])
def test_a_character_cut_by_the_limit_decodes_as_it_would_whole(name):
    tokenizer = tokenizer_of(name)
    tokens = tokenizer.encode_fragment("a歪🦙b")
    for limit in range(1, len(tokens) + 1):
        assert recite(tokens, name, max_tokens=limit)[0].text == tokenizer.decode(tokens[:limit])


@pytest.mark.parametrize("name", STYLES)
def test_a_completion_keeps_its_leading_space(name):
    assert recite(" the ferry", name)[0].text == " the ferry"


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_stops_do_not_depend_on_how_text_is_cut(pieces, stops):
    whole = "".join(pieces)
    ends = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    finder, shown = StopFinder(stops), ""
    for piece in pieces:
        visible, rest = finder.push(piece)
        shown += visible
        if rest is not None:
            break
    assert shown + finder.flush() == whole[: min(ends)[1] if ends else None]


@pytest.mark.parametrize("name", STYLES[:2])
@pytest.mark.parametrize("stop", ["ferry left", "\n", "🦙", "y l"])
def test_a_stop_ends_the_text_at_the_token_that_completes_it(name, stop):
    script = "The ferry left\nat 🦙 seven"
    result, _ = recite(script, name, stop=(stop, "never"))
    assert result.text == script[: script.index(stop)]
    assert result.outcome.finish_reason is FinishReason.STOP
    assert stop not in tokenizer_of(name).decode(result.tokens[:-1])


def test_the_start_of_a_stop_that_never_came_is_given_at_the_end():
    result, pieces = recite("The ferry", stop=("ferry left",))
    assert (result.text, pieces[-1]) == ("The ferry", "ferry")


def test_finish_reasons_and_usage():
    tokens = tokenizer_of("llama").encode_fragment("The ferry left")
    for limit, reason, count in [
        (0, FinishReason.LENGTH, 0),
        (len(tokens), FinishReason.LENGTH, len(tokens)),
        (len(tokens) + 1, FinishReason.STOP, len(tokens) + 1),
        (2**32 - 1, FinishReason.STOP, len(tokens) + 1),
    ]:
        outcome = recite(tokens, max_tokens=limit)[0].outcome
        assert (outcome.finish_reason, outcome.usage) == (reason, Usage(1, count))


def test_generation_ends_where_the_context_does():
    result = Driver(reciting([300] * 99), max_total_tokens=20).run(request(WORD, temperature=0))
    assert (result.outcome.finish_reason, result.outcome.usage.total) == (FinishReason.LENGTH, 20)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (request(Tokens((5,) * 401)), ErrorKind.TOO_LONG, "401 tokens.*at most 400"),
        (request(Tokens(())), ErrorKind.INVALID_INPUT, "empty"),
        (request(Tokens((1, VOCABULARY))), ErrorKind.INVALID_INPUT, "no token 512"),
        (request(logit_bias=((-1, 1.0),)), ErrorKind.INVALID_INPUT, "no token -1"),
    ],
)
def test_refusals(call, kind, words):
    with pytest.raises(InferenceError, match=words) as refusal:
        Driver(reciting("a")).run(call)
    assert refusal.value.kind is kind


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["the", "he f", "rry", "e", "歪", " ", "left the"]), min_size=1))
def test_banned_words_never_appear_however_they_are_spelt(words):
    script = "the ferry left the 歪 harbour"
    specials = tuple((id, -99.0) for id in range(4))
    result, _ = recite(script, banned_words=tuple(words), logit_bias=specials, max_tokens=20)
    assert not any(word in result.text for word in words)
    assert "arbour" in result.text


def test_a_banned_word_that_never_comes_changes_nothing():
    assert recite("the ferry", banned_words=("ferries",))[0].text == "the ferry"


def test_log_probabilities_are_the_models_own_before_any_bias():
    result, _ = recite([301], max_tokens=1, logprobs=2, logit_bias=((302, 99.0),))
    (entry,) = result.logprobs
    assert (entry.token.id, entry.token.logprob) == (302, pytest.approx(-30))
    assert [candidate.id for candidate in entry.alternatives] == [301, 0]
    assert entry.token.data.decode() == result.text
