"""Real models as agents, through `wasmllm serve` and OpenAI's client. For `make test-large`."""

import json
import os

import openai
import pydantic
import pytest

from tests.support.hub import snapshot
from tests.support.serving import model_server

pytestmark = [
    pytest.mark.skipif(not os.environ.get("WASMLLM_LARGE_MODELS"), reason="for `make test-large`"),
    pytest.mark.timeout(3600),
]

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smol": "HuggingFaceTB/SmolLM3-3B",
}


class Place(pydantic.BaseModel):
    city: str


class Sum(pydantic.BaseModel, extra="forbid"):
    answer: int


TOOLS = [
    openai.pydantic_function_tool(Place, name=name, description=f"Get a city's current {what}.")
    for name, what in [("get_temperature", "temperature"), ("get_time", "local time")]
]
RESULTS = {"get_temperature": '{"celsius": 23}', "get_time": '{"time": "11:47"}'}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    models = {
        name: {"path": snapshot(repository), "threads": 1, "step_timeout_seconds": 900}
        for name, repository in MODELS.items()
    }
    patient = "limits.request_timeout_seconds = 1800"
    with (
        model_server(tmp_path_factory.mktemp("agents"), models, patient) as server,
        openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=1800,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client,
    ):

        def ask(model, messages, **more):
            answer = client.chat.completions.create(
                model=model, messages=messages, temperature=0, max_tokens=600, **more
            )
            print(f"\n{model}: {answer.choices[0].message.to_dict()} {answer.usage.to_dict()}")
            return answer.choices[0], answer.usage.completion_tokens_details

        yield ask


@pytest.mark.parametrize("model", MODELS)
def test_a_loop_with_two_tools_ends_in_an_answer_from_both(ask, model):
    question = "What is the temperature in Lyon, and what is the local time there?"
    messages, called = [{"role": "user", "content": question}], set()
    for _ in range(4):
        choice, _ = ask(model, messages, tools=TOOLS, reasoning_effort="none")
        if choice.finish_reason != "tool_calls":
            break
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            assert json.loads(call.function.arguments) == {"city": "Lyon"}
            called.add(name := call.function.name)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULTS[name]})
    assert (choice.finish_reason, called) == ("stop", RESULTS.keys())
    assert "23" in choice.message.content
    assert "11:47" in choice.message.content


ADDITION = [
    {"role": "system", "content": "Think very briefly. Answer in one sentence."},
    {"role": "user", "content": "What is 17 + 25?"},
]


@pytest.mark.parametrize(
    ("asked", "thought_tokens"),
    [
        ({"chat_template_kwargs": {"enable_thinking": True}}, range(13, 600)),
        ({"chat_template_kwargs": {"enable_thinking": False}}, [0]),
        ({"thinking_token_budget": 12}, [12]),
    ],
    ids=["on", "off", "budget"],
)
def test_smollm3_answers_however_much_it_may_think(ask, asked, thought_tokens):
    choice, details = ask("smol", ADDITION, extra_body=asked)
    assert choice.finish_reason == "stop"
    assert "42" in choice.message.content
    assert "think>" not in choice.message.content
    assert details.reasoning_tokens in thought_tokens
    assert bool(choice.message.to_dict().get("reasoning_content")) == bool(details.reasoning_tokens)


def test_a_schema_binds_smollm3s_answer_and_not_its_thought(ask):
    schema = {"name": "sum", "strict": True, "schema": Sum.model_json_schema()}
    form = {"type": "json_schema", "json_schema": schema}
    choice, _ = ask(
        "smol", ADDITION, response_format=form, extra_body={"thinking_token_budget": 12}
    )
    assert Sum.model_validate_json(choice.message.content).answer == 42
    assert choice.message.reasoning_content[0].isalpha()
