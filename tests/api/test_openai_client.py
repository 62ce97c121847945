"""OpenAI's own client against `wasmllm serve`. It checks each reply against its types."""

import json

import numpy as np
import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.support.openai_client import THOUGHTFUL, Story, Switch, drawn
from tests.support.remote import ANSWER
from wasmllm.api.parameters import ChatParameters

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 12}


def test_models(client):
    assert [model.id for model in client.models.list()] == [
        "chat",
        "embedder",
        "eyes",
        "far",
        "reranker",
    ]
    assert client.models.retrieve("chat").id == "chat"
    assert [model.id for model in client.with_options(api_key="poor-key").models.list()] == ["chat"]


def test_a_streamed_completion_adds_up_to_the_whole_one(client):
    whole = client.completions.create(prompt="Once", logprobs=2, **GREEDY)
    [choice] = whole.choices
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 12)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == (
        choice.logprobs.token_logprobs
    )
    # OpenAI's type for a piece wants a finish reason, which its own server does not send either.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    *pieces, last = lenient.completions.create(
        prompt="Once", logprobs=2, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert "".join(piece.choices[0].text for piece in pieces) == choice.text
    offsets = [at for piece in pieces[:-1] for at in piece.choices[0].logprobs.text_offset]
    assert offsets == choice.logprobs.text_offset
    assert (pieces[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)


def test_several_prompts_and_several_choices(client):
    asked = {"model": "chat", "seed": 5}
    choices = client.completions.create(prompt=["a", "b"], n=2, **asked).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert choices[0].text != choices[1].text
    assert choices[2].text == client.completions.create(prompt="b", **asked).choices[0].text
    assert client.completions.create(prompt=[5, 6, 7], **asked).usage.prompt_tokens == 3


def test_a_streamed_chat_adds_up_to_the_whole_one(client):
    asked = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "n": 2, **GREEDY}
    whole = client.chat.completions.create(**asked)
    pieces = list(
        client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **asked)
    )
    for choice in whole.choices:
        own = [part for piece in pieces for part in piece.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        entries = [entry for part in own[:-1] for entry in part.logprobs.content]
        assert entries == choice.logprobs.content
        assert [len(entry.top_logprobs) for entry in entries] == [3] * 12
        assert (
            bytes(b for e in entries for b in e.bytes)
            .decode(errors="replace")
            .endswith(choice.message.content[-3:])
        )
    assert pieces[-1].usage == whole.usage


def test_a_schema(client):
    answer = client.chat.completions.parse(model="chat", messages=HELLO, response_format=Switch)
    assert isinstance(answer.choices[0].message.parsed, Switch)


def test_a_tool_is_called_and_its_result_goes_back(client):
    tools = [openai.pydantic_function_tool(Switch, name=name) for name in ("lamp", "fan")]
    choice = {"type": "function", "function": {"name": "fan"}}
    asked = {"model": "chat", "messages": HELLO, "tools": tools, "parallel_tool_calls": False}
    with client.chat.completions.stream(tool_choice=choice, seed=1, **asked) as stream:
        [streamed] = stream.get_final_completion().choices
    [whole] = client.chat.completions.create(tool_choice=choice, seed=1, **asked).choices
    [call], [same] = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert (call.function.name, call.function.arguments) == ("fan", same.function.arguments)
    Switch.model_validate(json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    before, after = (
        client.chat.completions.create(messages=messages, tools=tools, **GREEDY).usage.prompt_tokens
        for messages in (HELLO, [*HELLO, whole.message, result])
    )
    assert after > before


@pytest.mark.parametrize(
    "how",
    [
        {"tool_choice": {"type": "function", "function": {"name": "fan"}}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ],
)
def test_a_single_call_ends_the_answer_and_its_arguments_are_streamed(client, how):
    tools = [openai.pydantic_function_tool(Story, name="fan")]
    asked = {"model": "chat", "messages": HELLO, "tools": tools, "temperature": 0, **how}
    whole = client.chat.completions.create(**asked)
    [call] = whole.choices[0].message.tool_calls
    exact = whole.usage.completion_tokens
    chunks = list(client.chat.completions.create(stream=True, max_tokens=exact, **asked))
    first, *rest = (piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ())
    assert (first.type, first.function.name, bool(first.id)) == ("function", "fan", True)
    assert {(piece.index, piece.id, piece.function.name) for piece in rest} == {(0, None, None)}
    assert "".join(p.function.arguments for p in (first, *rest)) == call.function.arguments
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}),
        ("propertyNames", {"type": "object", "propertyNames": {"not": {"const": "a"}}}),
        ("not", {"not": {"type": "null"}}),
        ("pattern", {"type": "string", "pattern": "^(?=a).*$"}),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_under_strict(client, keyword, schema):
    schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}

    def ways(strict):
        function = {"name": "note", "parameters": schema, **strict}
        yield {"tools": [{"type": "function", "function": function}]}, f"note.*{keyword}"
        named = {"name": "note", "schema": schema, **strict}
        yield {"response_format": {"type": "json_schema", "json_schema": named}}, keyword

    for way, _ in ways({}):
        assert client.chat.completions.create(messages=HELLO, **GREEDY, **way).choices
    for way, words in ways({"strict": True}):
        with pytest.raises(openai.BadRequestError, match=words):
            client.chat.completions.create(messages=HELLO, **GREEDY, **way)


def test_tools_with_a_schema_give_calls_or_an_answer_that_fits(client):
    tools = [openai.pydantic_function_tool(Switch, name=name) for name in ("lamp", "fan")]
    asked = {"model": "chat", "messages": HELLO, "tools": tools, "response_format": Switch}
    message = client.chat.completions.parse(temperature=0, **asked).choices[0].message
    assert message.tool_calls or isinstance(message.parsed, Switch)
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "fan"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    answer = client.chat.completions.parse(tool_choice=choice, parallel_tool_calls=False, **asked)
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == ["fan"]


def test_a_call_that_was_cut_off_may_be_in_the_history(client):
    function = {"name": "weather", "arguments": '{"city": "Ly'}
    calls = [{"id": "a", "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": "a", "content": "not JSON"}
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, result]
    assert client.chat.completions.create(messages=messages, **GREEDY).usage.completion_tokens == 12


def test_a_last_message_is_continued(client):
    whole = client.chat.completions.create(messages=HELLO, **GREEDY).usage.prompt_tokens
    messages = [*HELLO, {"role": "assistant", "content": "a"}]
    more = {"continue_final_message": True, "add_generation_prompt": False}
    rest = client.chat.completions.create(messages=messages, extra_body=more, **GREEDY)
    assert rest.usage.prompt_tokens == whole + 1


def test_thought_is_kept_apart(client, far):
    far.script[:] = [THOUGHTFUL]
    whole = client.chat.completions.create(model="far", messages=HELLO)
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see", "It is so")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2
    chunks = client.chat.completions.create(model="far", messages=[*HELLO, message], stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Let me see"
    assert "".join(delta.get("content", "") for delta in deltas) == "It is so"
    assert far.received[-1].body["messages"][1]["reasoning"] == "Let me see"


@pytest.mark.parametrize(
    ("asked", "arguments", "budget"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}, None),
        ({"reasoning_effort": "low"}, {"enable_thinking": True}, 1024),
        ({"reasoning_effort": "low", "thinking_token_budget": 7}, {"enable_thinking": True}, 7),
        (
            {"chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}},
            {"enable_thinking": False, "tone": "dry"},
            None,
        ),
    ],
)
def test_the_switch_and_the_budget_reach_the_model(client, far, asked, arguments, budget):
    far.script[:] = [ANSWER]
    client.chat.completions.create(model="far", messages=HELLO, extra_body=asked)
    sent = far.received[-1].body
    assert (sent.get("chat_template_kwargs"), sent.get("thinking_token_budget")) == (
        arguments,
        budget,
    )


def test_every_parameter_of_openais_is_known_and_those_without_effect_change_nothing(client):
    defined = set(CompletionCreateParamsStreaming.__annotations__)
    assert defined <= set(ChatParameters.__struct_fields__)
    idle = {"store": True, "metadata": {"a": "b"}, "verbosity": "low", "service_tier": "flex"}
    idle |= {"user": "a", "reasoning_effort": "none", "parallel_tool_calls": True, "tools": []}
    plain, laden = (
        client.chat.completions.create(
            extra_body=more | {"messages": HELLO, **GREEDY}, messages=[], model=""
        )
        for more in ({}, dict.fromkeys(defined) | idle)
    )
    assert plain.choices == laden.choices
    with pytest.raises(openai.BadRequestError, match="web_search_options"):
        client.chat.completions.create(messages=HELLO, web_search_options={}, **GREEDY)


def test_an_image_changes_the_answer(client):
    def first_logprob(url):
        content = [
            {"type": "text", "text": "What?"},
            {"type": "image_url", "image_url": {"url": url}},
        ]
        messages = [{"role": "user", "content": content}]
        answer = client.chat.completions.create(
            model="eyes", messages=messages, max_tokens=1, temperature=0, logprobs=True
        )
        return answer.choices[0].logprobs.content[0].logprob

    assert first_logprob(drawn("red")) != first_logprob(drawn("blue"))
    with pytest.raises(openai.BadRequestError, match="send the image itself"):
        first_logprob(f"{client.base_url}picture.png")


def test_embeddings_in_both_encodings(client):
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    packed = lenient.embeddings.create(model="embedder", input=["one", "two"])
    plain = client.embeddings.create(model="embedder", input="two", encoding_format="float")
    np.testing.assert_allclose(packed.data[1].embedding, plain.data[0].embedding, atol=1e-6)
    assert packed.data[0].embedding != packed.data[1].embedding
    assert packed.usage.total_tokens > plain.usage.prompt_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("key", "changes", "error", "code", "parameter"),
    [
        ("wrong", {}, openai.AuthenticationError, "invalid_api_key", None),
        ("poor-key", {"model": "eyes"}, openai.PermissionDeniedError, "permission_denied", None),
        ("poor-key", {"max_tokens": 99}, openai.RateLimitError, "rate_limit_exceeded", None),
        ("shop-key", {"model": "missing"}, openai.NotFoundError, "model_not_found", None),
        (
            "shop-key",
            {"prompt": "word " * 5000},
            openai.BadRequestError,
            "context_length_exceeded",
            None,
        ),
        ("shop-key", {"temperature": -1}, openai.BadRequestError, "invalid_value", "temperature"),
        (
            "shop-key",
            {"extra_body": {"mirostat": 1}},
            openai.BadRequestError,
            "invalid_value",
            "mirostat",
        ),
        ("shop-key", {"echo": True}, openai.BadRequestError, "unsupported_parameter", "echo"),
    ],
)
def test_a_refusal_has_openais_shape(client, stream, key, changes, error, code, parameter):
    asked = {"prompt": "Once", "stream": stream, **GREEDY, **changes}
    with pytest.raises(error) as caught:
        client.with_options(api_key=key).completions.create(**asked)
    assert (caught.value.code, caught.value.param) == (code, parameter)
