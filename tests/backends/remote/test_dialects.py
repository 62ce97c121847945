"""Each server's own ways, on mocks that refuse what that server refuses."""

from dataclasses import replace

import pytest

from tests.support.engines import request
from tests.support.mock_server import mock_server, reply, stream
from tests.support.remote import ANSWER, DONE, OPEN_AI, called, complete, delta, failure
from tests.support.scripts import write_config
from tests.support.serving import run_guest
from wasmllm.calls import Deadline
from wasmllm.errors import ErrorKind
from wasmllm.inference import (
    Chat,
    EmbedRequest,
    FinishReason,
    JsonSchema,
    Message,
    RerankRequest,
    Tool,
    ToolCall,
    Usage,
)
from wasmllm.wire.spin import Parameters

HELLO = Chat((Message("user", ("Hello",)),))
WITH_TOOLS = replace(HELLO, tools=(Tool("f", "", "{}"),))


def server(kind):
    return f'{OPEN_AI}server = "{kind}"\n'


def refusal(message, status=400, **more):
    return reply({"error": {"message": message, **more}}, status)


@pytest.mark.parametrize(
    ("kind", "key"), [("ollama", "max_tokens"), ("standard", "max_completion_tokens")]
)
@pytest.mark.parametrize(
    "piece", [delta(content="a"), delta(reasoning="a"), called(0, "a", "f", "one")]
)
def test_a_server_that_passes_the_limit_is_hung_up_on(connect, kind, key, piece):
    backend, mock = connect(server(kind), stream(*[piece] * 9, then="stall"))
    completion = complete(backend, request(WITH_TOOLS, max_tokens=3))
    outcome = completion.outcome
    assert (outcome.finish_reason, outcome.usage.generated_tokens) == (FinishReason.LENGTH, 3)
    assert completion.text + completion.thought in ("aaa", "")
    assert (mock.received[0].body[key], outcome.tool_calls) == (3, ())
    assert mock.hung_up.wait(60)


def test_an_answer_that_just_fits_is_whole(connect):
    outcome = complete(connect(OPEN_AI, ANSWER)[0], request(max_tokens=1)).outcome
    assert (outcome.finish_reason, outcome.usage.prompt_tokens) == (FinishReason.STOP, 7)


def test_a_usage_of_zeros_does_not_make_an_answer_free(connect):
    zeros = {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}
    backend, _ = connect(OPEN_AI, stream(*[delta(content="a") | zeros] * 3, DONE))
    assert complete(backend, request(HELLO)).outcome.usage == Usage(2, 3)


def test_ollama_is_not_shown_tools_that_it_must_not_call(connect):
    backend, mock = connect(server("ollama"), ANSWER)
    complete(backend, request(replace(WITH_TOOLS, tool_choice="none")))
    assert "tools" not in mock.received[0].body


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        ("vllm", refusal("This model's maximum context length is 8 tokens.", code=400)),
        ("vllm", refusal("The prompt is longer than the maximum model length of 8.", code=400)),
        ("tgi", reply({"error": "`inputs` must have less than 8 tokens. Given: 9"}, 422)),
        ("tgi", stream({"error": {"message": "`inputs` tokens + `max_new_tokens` must be <= 8"}})),
        ("standard", refusal("max_tokens is too large: 99.", code="invalid_value")),
    ],
)
@pytest.mark.parametrize("prompt", ["Hello", HELLO])
def test_a_limit_beyond_the_context_is_left_out_and_a_prompt_beyond_it_is_too_long(
    connect, kind, refused, prompt
):
    backend, mock = connect(server(kind), refused, ANSWER, refused)
    assert complete(backend, request(prompt, max_tokens=99)).text == "Hi"
    assert [99 in sent.body.values() for sent in mock.received] == [True, False]
    assert failure(backend, request(prompt, max_tokens=99)).kind is ErrorKind.TOO_LONG
    assert len(mock.received) == 4


@pytest.mark.parametrize("limit", [99, None])
def test_vllm_is_given_its_own_context_as_the_limit_of_a_raw_text(connect, limit):
    refused = refusal("max_tokens=99 cannot be greater than max_model_len=80. Please", code=400)
    backend, mock = connect(server("vllm"), refused, ANSWER)
    assert complete(backend, request(max_tokens=limit)).text == "Hi"
    assert mock.received[1].body["max_tokens"] == 80, "with none, it stops after 16"


def test_vllm_is_told_to_cut_long_texts(connect):
    ranked = reply({"results": [{"index": 0, "relevance_score": 1, "document": {"text": "a"}}]})
    backend, mock = connect(server("vllm"), reply({"data": [{"embedding": [1.0]}]}), ranked)
    for asked in (
        EmbedRequest(model="m", tenant="t", texts=("a",)),
        RerankRequest(model="m", tenant="t", query="q", documents=("a",)),
    ):
        backend.submit(asked).result(Deadline(120))
    assert [sent.body["truncate_prompt_tokens"] for sent in mock.received] == [-1, -1]


@pytest.mark.parametrize("kind", ["tgi", "standard"])
def test_tgi_gets_no_top_p_of_one_and_no_empty_content_beside_calls(connect, kind):
    backend, mock = connect(server(kind), ANSWER)
    past = Message("assistant", ("",), (ToolCall("0", "f", "{}"),))
    complete(backend, request(Chat((*HELLO.messages, past)), temperature=0.5, top_p=1.0))
    sent = mock.received[0].body
    assert ("top_p" in sent, list(sent["messages"][1])) == (False, ["role", "tool_calls"])


def test_tgi_gets_a_schema_under_value_an_unsigned_seed_and_calls_within_text(connect):
    backend, mock = connect(server("tgi"), ANSWER)
    past = Message("assistant", ("Wait.",), (ToolCall("0", "weather", "{}"),))
    options = {"constraint": JsonSchema('{"type": "null"}'), "seed": -1, "temperature": 1.0}
    complete(backend, request(Chat((*HELLO.messages, past)), **options))
    sent = mock.received[0].body
    assert sent["response_format"] == {"type": "json", "value": {"type": "null"}}
    assert (sent["seed"], "weather" in sent["messages"][1]["content"]) == (2**64 - 1, True)


def test_defaults_that_a_reasoning_model_refuses_are_left_out_from_then_on(connect):
    def like_openai(handler):
        sent = handler.server.mock.received[-1].body
        codes = {"temperature": "unsupported_value", "top_p": "unsupported_parameter"}
        name = next((name for name in codes if name in sent), None)
        (refusal(f"no '{name}'", param=name, code=codes[name]) if name else ANSWER)(handler)

    backend, mock = connect(OPEN_AI, like_openai)
    asked = replace(request(), options=Parameters().options())
    assert [complete(backend, asked).text for _ in range(2)] == ["Hi", "Hi"]
    assert len(mock.received) == 3 + 1
    assert failure(backend, request(temperature=0.8)).kind is ErrorKind.UNSUPPORTED
    backend, _ = connect(f'{OPEN_AI}drop_options = ["temperature", "top_p"]', like_openai)
    assert complete(backend, request(temperature=0.3, top_p=0.5)).text == "Hi"


def test_a_guest_that_asks_for_the_default_top_k_has_chosen_it(tmp_path):
    script = """
print(llm.infer("far", "Hello").text)
try:
    llm.infer("far", "Hello", top_k=40)
except llm.UnsupportedError as error:
    print("`top_k`" in str(error))
"""
    with mock_server(ANSWER) as mock:
        config = write_config(tmp_path, {}, f'[models.far.remote]\nurl = "{mock.url}"\n{OPEN_AI}')
        assert run_guest(script, config, "far").stdout.split() == ["Hi", "True"]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_thought_is_kept_apart_and_counted(connect, key):
    pieces = delta(**{key: "Let me"}), delta(**{key: " see"}), delta(content="Hi")
    counts = {"prompt_tokens": 7, "completion_tokens": 9, "total_tokens": 16}
    told = {"usage": counts | {"completion_tokens_details": {"reasoning_tokens": 8}}}
    in_the_total = {"usage": counts | {"completion_tokens": 1}}
    endings = [stream(*pieces, *usage, DONE) for usage in ([], [told], [in_the_total])]
    backend, _ = connect(OPEN_AI, *endings)
    for usage in (Usage(2, 3, 2), Usage(7, 9, 8), Usage(7, 9, 2)):
        completion = complete(backend, request(HELLO))
        assert (completion.thought, completion.text) == ("Let me see", "Hi")
        assert completion.outcome.usage == usage


@pytest.mark.parametrize(
    ("kind", "key"),
    [("vllm", "reasoning"), ("ollama", "reasoning"), ("llama.cpp", "reasoning_content")],
)
def test_a_past_thought_is_sent_under_the_name_that_the_server_reads(connect, kind, key):
    backend, mock = connect(server(kind), ANSWER)
    past = Message("assistant", ("Hi",), thought="Hm")
    complete(backend, request(Chat((*HELLO.messages, past, *HELLO.messages))))
    assert mock.received[0].body["messages"][1] == {"role": "assistant", "content": "Hi", key: "Hm"}


def test_a_thought_within_the_text_is_taken_out_of_a_chat_alone(connect):
    pieces = [delta(content=text) for text in ("<think>", "Hm", "</think>", "\n\n", "1 <")]
    backend, _ = connect(server("vllm"), stream(*pieces, DONE))
    completion = complete(backend, request(HELLO))
    assert (completion.thought, completion.text) == ("Hm", "1 <")
    assert complete(backend, request("Hello")).text == "<think>Hm</think>\n\n1 <"


@pytest.mark.parametrize(
    ("kind", "thinking", "budget", "sent"),
    [
        ("standard", False, None, {"reasoning_effort": "none"}),
        ("ollama", True, None, {"reasoning_effort": "medium"}),
        ("vllm", False, None, {"chat_template_kwargs": {"enable_thinking": False}}),
        ("vllm", None, 9, {"thinking_token_budget": 9}),
        ("llama.cpp", None, 0, {"thinking_budget_tokens": 0}),
    ],
)
def test_thinking_is_asked_for_in_each_servers_words(connect, kind, thinking, budget, sent):
    backend, mock = connect(server(kind), ANSWER)
    complete(backend, request(HELLO))
    complete(backend, request(replace(HELLO, thinking=thinking), thinking_budget=budget))
    assert mock.received[1].body == mock.received[0].body | sent


@pytest.mark.parametrize(
    ("kind", "name", "chat", "options"),
    [
        ("standard", "thinking_budget", {}, {"thinking_budget": 9}),
        ("standard", "template_arguments", {"template_arguments": '{"a": 1}'}, {}),
        ("standard", "continue_final_message", {"continue_final_message": True}, {}),
        ("tgi", "thinking", {"thinking": False}, {}),
        ("tgi", "presence_penalty", {}, {"presence_penalty": 1.0}),
        ("ollama", "tool_choice", {"tool_choice": "required"}, {}),
        ("ollama", "logit_bias", {}, {"logit_bias": ((1, 1.0),)}),
    ],
)
def test_what_a_server_would_skip_is_refused_by_name(connect, kind, name, chat, options):
    messages = (*HELLO.messages, Message("assistant", ("Well",)))
    asked = request(replace(WITH_TOOLS, messages=messages, **chat), **options)
    error = failure(connect(server(kind), ANSWER)[0], asked)
    assert (error.kind, f"`{name}`" in error.message) == (ErrorKind.UNSUPPORTED, True)


@pytest.mark.parametrize("name", ["chat_template", "messages", "eos_token"])
def test_a_template_argument_cannot_replace_a_servers_template_or_what_it_is_given(connect, name):
    backend, mock = connect(server("vllm"), ANSWER)
    chat = replace(HELLO, template_arguments=f'{{"{name}": "Hello"}}')
    error = failure(backend, request(chat))
    assert (error.kind, f"`{name}`" in error.message) == (ErrorKind.INVALID_INPUT, True)
    assert not mock.received


@pytest.mark.parametrize("kind", ["standard", "llama.cpp", "wasmllm"])
def test_a_stop_string_goes_beside_a_constraint_only_where_it_cannot_break_it(connect, kind):
    backend, mock = connect(server(kind), ANSWER)
    for constraint in (None, JsonSchema("{}")):
        complete(backend, request(HELLO, stop=(",",), constraint=constraint))
    assert ["stop" in sent.body for sent in mock.received] == [True, kind == "wasmllm"]


def test_a_refusal_is_no_answer_to_a_schema(connect):
    backend, _ = connect(OPEN_AI, stream(delta(refusal="I can"), delta(refusal="not."), DONE))
    assert complete(backend, request(HELLO)).text == "I cannot."
    error = failure(backend, request(HELLO, constraint=JsonSchema("{}")))
    assert 'declined to answer: "I cannot."' in error.message


def test_llama_2s_markers_become_messages(connect):
    backend, mock = connect(OPEN_AI, ANSWER)
    complete(backend, request("<s>[INST] <<SYS>>Be brief.<</SYS>> Hello [/INST] Well"))
    said = [tuple(message.values()) for message in mock.received[0].body["messages"]]
    assert said == [("system", "Be brief."), ("user", "Hello"), ("assistant", "Well")]
