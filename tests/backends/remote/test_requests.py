"""What goes to a server, and what is made of its replies."""

import asyncio
import email.utils
import re
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.support.engines import backend_from, request
from tests.support.mock_server import reply, stream
from tests.support.remote import ANSWER, DONE, OPEN_AI, USAGE, called, complete, delta, failure
from tests.support.tiny_models import tiny_model
from wasmllm.backends.remote.replies import Reply
from wasmllm.calls import Deadline
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError, ErrorKind, InferenceError
from wasmllm.inference import (
    Chat,
    Choices,
    EmbedRequest,
    FinishReason,
    Image,
    JsonSchema,
    Message,
    Regex,
    Tokens,
    Tool,
    ToolCall,
    Usage,
)
from wasmllm.wire.spin import Parameters

INFERRED = {"text": "Hi", "usage": {"promptTokenCount": 7, "generatedTokenCount": 2}}


def test_spins_protocol_carries_every_parameter_and_the_path(connect):
    backend, mock = connect('auth_token = "t"', reply(INFERRED, 200, "text/html"), path="/a/?b=c")
    completion = complete(backend, replace(request("Hello"), options=Parameters().options()))
    assert (completion.text, completion.outcome.usage) == ("Hi", Usage(7, 2))
    assert completion.outcome.finish_reason is FinishReason.STOP
    options = {"maxTokens": 100, "repeatPenalty": 1.1, "repeatPenaltyLastNTokenCount": 64}
    options |= {"temperature": 0.8, "topK": 40, "topP": 0.9}
    assert mock.received[0].path == "/a/infer?b=c"
    assert mock.received[0].body == {"model": "model", "prompt": "Hello", "options": options}


@pytest.mark.parametrize("path", ["/proxy", "/proxy/", "/proxy/v1", "/proxy/v1/"])
def test_a_standard_server_gets_a_prompt_as_a_message_and_only_openais_parameters(connect, path):
    backend, mock = connect(f'{OPEN_AI}[models.model]\nremote_name = "far"', ANSWER, path=path)
    options = {"temperature": 0.5, "top_p": 0.7, "seed": 3, "presence_penalty": 1.0}
    options["frequency_penalty"] = 2.0
    more = {"stop": ("x",), "logit_bias": ((9, -1e9),), "constraint": None, "max_tokens": 5}
    assert complete(backend, request("Hello", **options, **more)).outcome.usage == Usage(7, 2)
    [sent] = mock.received
    assert sent.path == "/proxy/v1/chat/completions"
    assert sent.body == {
        "model": "far",
        "messages": [{"role": "user", "content": "Hello"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_completion_tokens": 5,
        "stop": ["x"],
        "logit_bias": {"9": -100},
        **options,
    }
    assert set(sent.body) <= set(CompletionCreateParamsStreaming.__annotations__)
    assert "authorization" not in sent.headers


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("top_k", {"top_k": 5}),
        ("min_p", {"min_p": 0.1}),
        ("repeat_penalty", {"repeat_penalty": 1.3, "repeat_last_n": 9}),
        ("banned_words", {"banned_words": ("a",)}),
        ("regex", {"constraint": Regex("a")}),
        ("choices", {"constraint": Choices(("a",))}),
    ],
)
def test_an_option_that_the_api_lacks_is_refused_by_name(connect, name, options):
    backend, mock = connect(OPEN_AI, ANSWER)
    error = failure(backend, request(**options))
    assert (error.kind, f"`{name}`" in error.message) == (ErrorKind.UNSUPPORTED, True)
    assert mock.received == []


def test_a_default_that_the_api_lacks_is_mentioned_once_and_an_operator_may_drop_more(
    connect, caplog
):
    backend, mock = connect(f'{OPEN_AI}drop_options = ["min_p", "seed"]', ANSWER)
    asked = replace(request(), options=replace(Parameters().options(), min_p=0.1, seed=1))
    assert [complete(backend, asked).text for _ in range(2)] == ["Hi", "Hi"]
    assert re.findall(r"has no `(\w+)`", caplog.text) == ["repeat_penalty", "top_k"]
    assert not {"seed", "min_p", "top_k"} & set(mock.received[0].body)


def test_vllm_gets_its_own_additions_and_lists_of_log_probabilities_are_read(connect):
    lists = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1, "b": -0.5}]}
    choice = {"text": "a", "logprobs": lists, "finish_reason": "length"}
    backend, mock = connect(f'{OPEN_AI}server = "vllm"', stream({"choices": [choice]}, DONE))
    options = {"top_k": 5, "repeat_penalty": 1.2, "repeat_last_n": 9, "banned_words": ("b",)}
    completion = complete(backend, request(**options, constraint=Regex("a"), logprobs=1))
    expected = {
        "prompt": "Once upon a time",
        "max_tokens": 2**31 - 1,
        "top_k": 5,
        "bad_words": ["b"],
    }
    expected |= {"repetition_penalty": 1.2, "structured_outputs": {"regex": "a"}, "logprobs": 1}
    assert {key: mock.received[0].body[key] for key in expected} == expected
    [entry] = completion.logprobs
    assert [(c.data, c.logprob) for c in (entry.token, *entry.alternatives)] == [
        (b"a", -1),
        (b"b", -0.5),
    ]
    assert completion.outcome.usage == Usage(4, 1), "with no usage from the server, a guess"


def test_images_tools_and_schemas_travel_and_a_call_is_put_together(connect):
    parts = called(0, '{"a"', "f", "one"), called(1, "{}", "g", "two"), called(0, ": 1}")
    backend, mock = connect(OPEN_AI, stream(*parts, delta("tool_calls"), DONE), ANSWER)
    messages = (
        Message("user", ("See", Image(b"\x89PNG"))),
        Message("assistant", (), (ToolCall("old", "f", "{}"),)),
        Message("tool", ("4",), tool_call_id="old"),
    )
    outcome = complete(backend, request(Chat(messages, (Tool("f", "does", "{}"),)))).outcome
    assert outcome.tool_calls == (ToolCall("one", "f", '{"a": 1}'), ToolCall("two", "g", "{}"))
    assert outcome.finish_reason is FinishReason.TOOL_CALLS
    user, assistant, tool = mock.received[0].body["messages"]
    assert user["content"][1]["image_url"] == {"url": "data:image/png;base64,iVBORw=="}
    assert (assistant["tool_calls"][0]["id"], tool["tool_call_id"]) == ("old", "old")
    complete(backend, request(constraint=JsonSchema('{"type": "null"}')))
    assert mock.received[1].body["response_format"]["json_schema"]["schema"] == {"type": "null"}
    assert failure(backend, request(constraint=JsonSchema("{"))).kind is ErrorKind.INVALID_INPUT


def test_what_a_server_leaves_out_is_an_error(connect):
    one = {"data": [{"index": 0, "embedding": [1.0]}]}
    backend, _ = connect(OPEN_AI, ANSWER, reply(one))
    assert "no log-probabilities" in failure(backend, request(logprobs=1)).message
    with pytest.raises(InferenceError, match="2 vectors"):
        backend.submit(EmbedRequest(model="m", tenant="t", texts=("a", "b"))).result(Deadline(120))
    context = replace(request(Tokens((1,))), affinity="a context")
    assert failure(backend, context).kind is ErrorKind.UNSUPPORTED


def test_a_server_that_does_not_stream_is_understood(connect):
    whole = {**USAGE, "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    completion = complete(connect(OPEN_AI, reply(whole))[0], request())
    assert (completion.text, completion.outcome.usage) == ("Hi", Usage(7, 2))


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_as_long_as_it_was_told_to(connect, as_date):
    began = time.monotonic()
    wait = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else 1
    backend, mock = connect(OPEN_AI, reply(b"", 429, retry_after=wait), ANSWER)
    assert complete(backend, request()).text == "Hi"
    assert mock.received[1].at - began >= 1


@pytest.mark.parametrize("closed", ["generation", "backend"])
def test_text_comes_before_the_end_and_closing_hangs_up(connect, closed):
    backend, mock = connect(OPEN_AI, stream(delta(content="Hi"), then="stall"))
    generation = backend.submit(request())
    assert generation.read(Deadline(120)).text == "Hi"
    (generation if closed == "generation" else backend).close()
    assert mock.hung_up.wait(60)
    if closed == "backend":
        with pytest.raises(InferenceError, match="shutting down"):
            generation.read(Deadline(120))
    assert generation.close().usage.generated_tokens == 1


def test_a_tenant_has_only_so_many_calls_open(connect):
    keys = f"{OPEN_AI}[models.model]\nmax_concurrent_requests = 1"
    backend, _ = connect(keys, stream(then="stall"))
    first = backend.submit(request())
    assert failure(backend, request()).kind is ErrorKind.OVERLOADED
    backend.submit(request(tenant="another")).close()
    first.close()
    backend.submit(request()).close()


def test_one_model_may_be_remote_beside_a_local_one(connect):
    table = f"models.near.path = '{tiny_model()}'\n[models.far.remote]"
    backend, mock = connect('auth_token = "hush"', reply(INFERRED), table=table)
    assert complete(backend, request(model="far")).text == "Hi"
    assert complete(backend, request(model="near", max_tokens=1)).tokens
    assert (backend.models(), len(mock.received)) == (["far", "near"], 1)
    assert [status.state for status in backend.status()] == ["ready", "remote"]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r"), min_size=1)),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.integers(1, 9),
)
def test_events_do_not_depend_on_line_ends_or_where_the_bytes_are_split(texts, end, size):
    wire = b"\xef\xbb\xbf"
    for text in texts:
        lines = [b"data: " + line for line in text.encode().split(b"\n")]
        wire += end.join([*lines, b": a comment", b"", b""])

    async def pieces():
        for start in range(0, len(wire), size):
            yield wire[start : start + size]

    async def read():
        return [event.decode() async for event in Reply(pieces(), "", 1).events()]

    assert asyncio.run(read()) == texts


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", "`llm_compute.url` is missing"),
        ('url = "localhost:8000"', "`url` is not an address"),
        ('url = "http://localhost:port"', "`url` is not an address"),
        ('url = "http://me:hush@localhost"', "`auth_token`"),
        ('url = "http://localhost"\napi_type = "openai"', "did you mean `open_ai`"),
        ('url = "http://localhost"\nserver = "vllm"', 'add `api_type = "open_ai"`'),
        ('url = "http://localhost"\nauth_token = "hush\\nmore"', "not ASCII"),
        ('url = "http://localhost"\nauth_token_env = "hush"', "is not set"),
        ('url = "http://localhost"\nauth_token = "hush"\nauth_token_env = "A"', "keep one"),
    ],
)
def test_a_wrong_table_is_explained_without_its_secret(tmp_path, keys, words):
    with pytest.raises(ConfigError) as caught:
        backend_from(tmp_path, f'[llm_compute]\ntype = "remote_http"\n{keys}')
    assert words in str(caught.value)
    assert "hush" not in str(caught.value)


def test_a_printed_config_shows_no_secret(tmp_path):
    (file := tmp_path / "config.toml").write_text(
        'tenants.a.api_keys = ["hush"]\n[models.a.remote]\nurl = "http://localhost/?key=hush"\n'
        '[llm_compute]\ntype = "remote_http"\nurl = "http://localhost"\nauth_token = "hush"'
    )
    assert "hush" not in repr(load_runtime_config(file))
