"""`/v1/responses`, through OpenAI's own client."""

import itertools

import openai
import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.support.mock_server import stream
from tests.support.openai_client import THOUGHTFUL, Story, Switch, drawn
from tests.support.remote import ANSWER, DONE, called, delta
from wasmllm.api.response_parameters import ResponseParameters

GREEDY = {"model": "chat", "temperature": 0, "max_output_tokens": 12}
LOGPROBS = ["message.output_text.logprobs"]


def tool(name, model=Switch):
    return {"type": "function", **openai.pydantic_function_tool(model, name=name)["function"]}


def names(events):
    return [name.removeprefix("response.") for name, _ in itertools.groupby(e.type for e in events)]


def test_a_response_is_what_a_chat_gives(client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = client.chat.completions.create(
        model="chat", messages=messages, temperature=0, max_tokens=12, logprobs=True
    )
    response = client.responses.create(
        input="Hello", instructions="Be brief.", include=LOGPROBS, **GREEDY
    )
    [part], [choice] = response.output[0].content, chat.choices
    assert part.text == choice.message.content
    assert [e.logprob for e in part.logprobs] == [e.logprob for e in choice.logprobs.content]
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_stream_adds_up_to_the_whole_response(client):
    whole = client.responses.create(input="Hello", **GREEDY)
    events = list(client.responses.create(input="Hello", stream=True, **GREEDY))
    assert names(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert text == events[-1].response.output_text == whole.output_text
    assert events[-1].response.usage == whole.usage


def test_a_typed_object_whole_and_streamed(client):
    asked = {"model": "chat", "input": "Hello", "text_format": Switch, "temperature": 0}
    with client.responses.stream(**asked) as events:
        streamed = events.get_final_response().output_parsed
    assert isinstance(streamed, Switch)
    assert streamed == client.responses.parse(**asked).output_parsed


def test_a_tool_loop(client):
    asked = {"model": "chat", "tools": [tool("lamp"), tool("tell", Story)], "temperature": 0}
    history = [{"role": "user", "content": "Hello"}]
    choice = {"type": "function", "name": "tell"}
    with client.responses.stream(input=history, tool_choice=choice, **asked) as events:
        pieces = [event.delta for event in events if event.type.endswith("arguments.delta")]
        first = events.get_final_response()
    [call] = first.output
    assert (call.name, call.status, call.arguments) == ("tell", "completed", "".join(pieces))
    assert len(pieces) > 1
    Story.model_validate_json(call.arguments)
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "done"}]
    second = client.responses.create(input=history, max_output_tokens=3, **asked)
    assert second.usage.input_tokens > first.usage.total_tokens
    [cut] = client.responses.create(
        input="Hello", tool_choice=choice, max_output_tokens=60, **asked
    ).output
    assert (cut.status, call.arguments[:5]) == ("incomplete", cut.arguments[:5])


def test_an_image_changes_the_answer(client):
    def first_logprob(url):
        content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
        response = client.responses.create(
            input=[{"role": "user", "content": content}],
            top_logprobs=1,
            **GREEDY | {"model": "eyes"},
        )
        return response.output[0].content[0].logprobs[0].logprob

    assert first_logprob(drawn("red")) != first_logprob(drawn("blue"))
    with pytest.raises(openai.BadRequestError, match="send the image itself"):
        first_logprob(f"{client.base_url}picture.png")


@pytest.mark.parametrize(
    ("summary", "parts", "event"),
    [
        (None, "content", "reasoning_text.delta"),
        ("auto", "summary", "reasoning_summary_text.delta"),
    ],
)
def test_thought_is_an_item_of_its_own_and_may_be_sent_back(client, far, summary, parts, event):
    far.script[:] = [THOUGHTFUL]
    asked = {"model": "far", "reasoning": {"effort": "minimal", "summary": summary}}
    with client.responses.stream(input="Hello", **asked) as events:
        assert event in names(events)
        response = events.get_final_response()
    thought, _ = response.output
    assert ([part.text for part in getattr(thought, parts)], response.output_text) == (
        ["Let me see"],
        "It is so",
    )
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    output = client.responses.create(input="Hello", **asked).output
    client.responses.create(input=[*output, {"role": "user", "content": "Why?"}], **asked)
    sent = far.received[-1].body
    said = {"role": "assistant", "content": "It is so", "reasoning": "Let me see"}
    assert (sent["messages"][0], sent["thinking_token_budget"]) == (said, 256)


def test_text_and_calls_written_at_once_are_one_turn(client, far):
    pieces = called(0, '{"on"', "lamp", "a"), called(1, "", "fan", "b"), called(0, ": true}")
    far.script[:] = [stream(delta(content="Wait."), *pieces, DONE)]
    asked = {"model": "far", "tools": [tool("lamp"), tool("fan")]}
    output = client.responses.create(input="Hello", **asked).output
    assert [(call.call_id, call.arguments) for call in output[1:]] == [
        ("a", '{"on": true}'),
        ("b", "{}"),
    ]
    done = [{"type": "input_text", "text": "done"}]
    results = [{"type": "function_call_output", "call_id": id, "output": done} for id in "ab"]
    client.responses.create(
        input=[{"role": "developer", "content": "Hi"}, *output, *results], **asked
    )
    messages = far.received[-1].body["messages"]
    assert [message["role"] for message in messages] == ["system", "assistant", "tool", "tool"]
    assert [call["id"] for call in messages[1]["tool_calls"]] == ["a", "b"]


def test_a_tool_loop_goes_on_with_references_in_place_of_thoughts_and_remarks(client, far):
    said = delta(reasoning="Hm"), delta(content="Wait."), called(0, "{}", "fan", "a")
    far.script[:] = [stream(*said, DONE)]
    *told, call = client.responses.create(model="far", input="Hello").output
    references = [{"type": "item_reference", "id": item.id} for item in told]
    result = {"type": "function_call_output", "call_id": "a", "output": "done"}
    answer = {"role": "assistant", "content": "It is on."}
    client.responses.create(model="far", input=[*references, call, result, references[0], answer])
    messages = far.received[-1].body["messages"]
    assert [message["role"] for message in messages] == ["assistant", "tool", "assistant"]


def test_a_failure_in_mid_stream_is_raised_by_the_client(client, far):
    far.script[:] = [stream(delta(content="Hel"), then="cut")]
    with pytest.raises(openai.APIError, match="broke off"):
        list(client.responses.create(model="far", input="Hello", stream=True))
    raw = client.responses.with_streaming_response
    with raw.create(model="far", input="Hello", stream=True) as response:
        told = [line for line in response.iter_lines() if line.startswith("event: ")]
    assert told[-2:] == ["event: error", "event: response.failed"]


def test_every_parameter_of_openais_is_known_and_those_without_effect_change_nothing(client, far):
    defined = set(ResponseCreateParamsStreaming.__annotations__)
    assert defined <= set(ResponseParameters.__struct_fields__)
    idle = {"store": True, "metadata": {"a": "b"}, "truncation": "auto", "max_tool_calls": 1}
    idle |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}, "tools": []}
    far.script[:] = [ANSWER]
    for more in ({}, dict.fromkeys(defined) | idle):
        response = client.responses.create(extra_body=more | {"model": "far", "input": "Hello"})
    assert far.received[-1].body == far.received[-2].body
    assert (response.metadata, response.store) == ({"a": "b"}, False)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"conversation": "conv_1"}, "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "send the whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "not 'input_file'"),
        ({"input": [{"content": "Hello"}]}, "no `role`"),
        ({"input": []}, "number of messages"),
        ({"input": "word " * 5000}, "shorten it"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ({"tool_choice": {"type": "function", "name": "fan"}}, "not in `tools`"),
    ],
)
def test_a_refusal_names_its_remedy(client, streamed, changes, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.responses.create(**{"input": "Hello", "stream": streamed, **GREEDY, **changes})
