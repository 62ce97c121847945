import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.backends.remote.deltas import Calls, InlineThought
from wasmllm.backends.remote.replies import Fault
from wasmllm.wire.openai import CalledPiece, CallPiece

LYON, ROME = '{"city": "Lyon"}', '{"city": "Rome"}'


def gather(told, only_one=False):
    """Each of `told` is an event's index, id, name and arguments."""
    calls = Calls(only_one)
    events = [[CallPiece(index, id, None, CalledPiece(*rest))] for index, id, *rest in told]
    pieces = [piece for event in events for piece in calls.add(event)] + [*calls.close()]
    whole = calls.whole()
    for index, call in enumerate(whole):
        first, *rest = own = [piece for piece in pieces if piece.index == index]
        assert (first.id, first.name) == (call.id, call.name)
        assert not any(piece.id or piece.name for piece in rest)
        assert "".join(piece.arguments for piece in own) == call.arguments
    assert len({call.id for call in whole}) == len({piece.index for piece in pieces})
    return [(call.name, call.arguments) for call in whole]


@pytest.mark.parametrize("index", [None, 0])
@pytest.mark.parametrize("ids", [("a", "b"), ("", ""), (None, None)])
def test_geminis_calls_stay_apart_with_no_index_of_their_own(index, ids):
    told = [(index, ids[0], "f", LYON), (index, ids[1], "f", ROME)]
    assert gather(told) == [("f", LYON), ("f", ROME)]
    assert gather(told, only_one=True) == [("f", LYON)]


@pytest.mark.parametrize(
    "later", [(None, None), ("a", None), ("a", "f"), (None, "f"), ("fresh", None), ("", "")]
)
def test_a_call_stays_one_whatever_its_pieces_repeat(later):
    told = [(0, "a", "f", '{"a": '), (0, *later, "{}"), (0, *later, "}")]
    assert gather(told) == [("f", '{"a": {}}')]


def test_empty_arguments_are_an_empty_object_and_a_name_may_come_late():
    assert gather([(0, "a", "f", ""), (1, "b", "g", None)]) == [("f", "{}"), ("g", "{}")]
    assert gather([(0, "a", None, "{"), (0, None, "f", "}")]) == [("f", "{}")]
    with pytest.raises(Fault, match="no name"):
        gather([(0, "a", None, "{}")])


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "a", " ", "\n"]), max_size=8),
    st.lists(st.integers(0, 40)),
)
def test_a_thought_is_found_wherever_the_text_is_cut(words, cuts):
    text, inline = "".join(words), InlineThought()
    edges = itertools.pairwise([0, *sorted(cuts), None])
    parts = [inline.split(text[start:end]) for start, end in edges] + [inline.close()]
    expected = "", text
    if text.lstrip().startswith("<think>"):
        thought, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
        expected = thought, answer.lstrip()
    assert tuple(map("".join, zip(*parts, strict=True))) == expected
