"""Messages that were stored as JSON, or written for OpenAI."""

import copy
import dataclasses
import json
import pickle

import pytest

from wasmllm_sdk import llm
from wasmllm_sdk.testing import FakeLlm

CALL = llm.ToolCall("call_1", "weather", {"city": "Oslo"})


def received(messages):
    with FakeLlm("Fine.") as fake:
        llm.chat("any", messages)
    return fake.requests[0].messages


@pytest.mark.parametrize("form", [lambda message: message, dataclasses.asdict])
def test_an_answer_can_be_stored_as_json_and_passed_back(form):
    with FakeLlm(llm.Message("assistant", "", [CALL], thought="Ask.")):
        answer = llm.chat("any", "Rain?", tools=[llm.Tool("weather")]).message
    history = [llm.user("Rain?"), answer, llm.Message("tool", "yes", tool_call_id=CALL.id)]
    assert received(json.loads(json.dumps([*map(form, history)]))) == received(history)


def test_an_image_lasts_through_json():
    history = [llm.user("What is it?", llm.Image(b"\x89PNG\r\n\x1a\n"))]
    assert received(json.loads(json.dumps(history))) == received(history)


def test_a_message_can_be_made_again_from_its_json():
    history = [llm.user("What?", llm.Image(b"\x89PNG")), llm.Message("assistant", "", [CALL])]
    again = [llm.Message(**stored) for stored in json.loads(json.dumps(history))]
    assert received(again) == received(history)


def test_openais_messages_are_taken():
    call = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    theirs = [
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": None, "audio": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "yes"},
    ]
    ours = [llm.user("Rain?"), llm.Message("assistant", "", [CALL])]
    assert received(theirs) == received([*ours, llm.Message("tool", "yes", tool_call_id="call_1")])


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"text": "hi"}, "key 'text'"),
        ({"content": [{"type": "audio"}]}, "`text` or `image_url`"),
        ({"content": [{"type": "image_url", "image_url": {"url": "/a.png"}}]}, "fetch it first"),
        ({"tool_calls": [{"name": "weather"}]}, "must have an `id`"),
        ({"tool_calls": [{"id": "a", "name": "b", "arguments": "{"}]}, "JSON object"),
    ],
)
def test_a_wrong_message_is_explained(more, said):
    with pytest.raises(llm.InvalidInputError, match=said):
        received([{"role": "assistant", **more}])


def test_a_message_is_still_a_value():
    message = llm.system("Be brief.")
    assert len({message, copy.deepcopy(message)}) == 1
    assert dataclasses.replace(message, content="No.")["content"] == "No."
    with pytest.raises(TypeError, match="cannot be changed"):
        message["content"] = "Be long."


def test_two_messages_are_either_equal_or_not():
    one, other = llm.Message("user", ["a"]), llm.Message("user", ("a",))
    assert (one == other, one != other, one != copy.copy(one)) == (False, True, False)


def test_a_message_that_was_pickled_before_it_was_a_dict_is_whole():
    state = {"role": "user", "content": "Hi", "tool_calls": (), "tool_call_id": None}
    made = b"cwasmllm_sdk.llm._messages\nMessage\n)\x81"
    message = pickle.loads(made + pickle.dumps(state, 0).removesuffix(b".") + b"b.")
    assert json.dumps(message) == json.dumps(llm.Message("user", "Hi"))
