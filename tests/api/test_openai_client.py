"""OpenAI's own client against `wasmllm serve`. It checks each reply against its types."""

import base64
import io
import json

import numpy as np
import openai
import pydantic
import pytest
from PIL import Image

from tests.models.tiny_vision import build_vision_model
from tests.support.serving import model_server, tiny_models

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 12}
KEYS = """
tenants.shop.api_keys = ["shop-key"]
tenants.poor = { api_keys = ["poor-key"], tokens_per_minute = 30, models = ["chat"] }
"""


class Switch(pydantic.BaseModel):
    on: bool


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    build_vision_model(directory / "eyes")
    models = {**tiny_models(directory), "eyes": directory / "eyes"}
    with (
        model_server(directory, models, KEYS) as server,
        openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key="shop-key",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        ) as client,
    ):
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["chat", "embedder", "eyes", "reranker"]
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

    def drawn(colour):
        Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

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
