"""Guest code on ordinary Python."""

import inspect
import runpy
from dataclasses import dataclass
from enum import Enum

import pytest

from tests.support.guests import ROOT
from wasmllm_sdk import llm
from wasmllm_sdk._bindings.imports import llm_generation
from wasmllm_sdk.testing import FakeLlm


def example(name):
    return runpy.run_path(ROOT / "examples" / name / "app.py")


def test_replies_come_in_order_and_requests_are_kept():
    picture = llm.Image(b"\x89PNG")
    with FakeLlm("one two three", "yes") as fake:
        assert list(llm.stream("a", "Count:", stop=" three", seed=None)) == ["one", " two"]
        answer = llm.chat("b", [llm.system("Be brief."), llm.user(picture, "A cat?")], top_k=3)
        with pytest.raises(AssertionError, match="no reply left"):
            llm.infer("a", "More")
    assert (answer.text, answer.finish_reason) == ("yes", llm.FinishReason.STOP)
    first, second, _ = fake.requests
    assert (first.model, first.prompt, first.options) == ("a", "Count:", {"stop": [" three"]})
    assert second.messages == (llm.system("Be brief."), llm.user(picture, "A cat?"))


def test_a_reply_can_be_cut_short_cancelled_or_an_error():
    with FakeLlm("one two", "one two", llm.QuotaError("used up", retry_after=3), models=["a"]):
        cut = llm.infer("a", "", max_tokens=2, logprobs=1)
        with llm.stream("a", "") as stream:
            next(stream)
        with pytest.raises(llm.QuotaError):
            llm.infer("a", "")
        with pytest.raises(llm.DeniedError):
            llm.generate_embeddings("b", "")
    assert (cut.finish_reason, [token.text for token in cut.logprobs]) == ("length", ["o", "n"])
    assert (stream.finish_reason, stream.result().text) == ("cancelled", "one")


def test_a_function_answers_every_later_request():
    with FakeLlm("first", lambda request: request.prompt.upper()):
        assert [llm.infer("a", prompt).text for prompt in "xyz"] == ["first", "Y", "Z"]


def test_a_tool_gets_typed_arguments_and_gives_json():
    class Unit(Enum):
        CELSIUS = "C"

    @dataclass
    class Reading:
        degrees: float
        unit: Unit

    def weather(city: str, unit: Unit, days: int = 1) -> Reading:
        """The weather."""
        return Reading(len(city) * days, unit)

    with FakeLlm(llm.ToolCall("7", "weather", {"city": "Oslo", "unit": "C"}), "Cold.") as fake:
        reply = llm.chat("a", "Oslo?", tools=[weather])
        result = llm.call_tool(reply.tool_calls[0], [weather])
        llm.chat("a", [reply.message, result])
    (tool,) = fake.requests[0].tools
    assert (tool.description, tool.parameters["required"]) == ("The weather.", ["city", "unit"])
    assert result == llm.Message("tool", '{"degrees": 4, "unit": "C"}', tool_call_id="7")
    assert fake.requests[1].messages[0].tool_calls == tuple(reply.tool_calls)
    assert fake.requests[1].messages[1] == result


def test_the_examples_algorithms_run_on_it():
    search = example("semantic-search")["search"]
    with FakeLlm("Paris.", " negative", " positive"):
        tokens = example("beam-search")["beam_search"](llm.Context("a", "Where?"), 1, 20)
        assert llm.detokenize("a", tokens) == "Paris."
        context, classify = llm.Context("a", "Review:"), example("classification")["classify"]
        assert [classify(context, text)[0] for text in ("Bad", "Good")] == ["negative", "positive"]
        assert search("red bus", ["a green tree", "the bus is red"], 1)[0][1] == "the bus is red"
        assert llm.rerank("a", "red bus", ["a tree", "a bus"]).results[0].index == 1


def test_a_command_stays_a_function(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app", "Why?"])
    with FakeLlm(lambda request: f"{request.messages[0].content} Because."):
        example("streaming")["main"]()
    assert capsys.readouterr().out == "Why? Because.\n"


def test_outside_a_guest_and_a_fake_the_error_names_both():
    with FakeLlm():
        assert llm.models() == []
    with pytest.raises(RuntimeError, match=r"wasmllm build.*FakeLlm"):
        llm.models()


def test_a_misspelt_option_is_refused():
    with FakeLlm("hi"), pytest.raises(TypeError, match=r"'max_token'.*max_tokens"):
        llm.infer("a", "hi", max_token=1)


def test_the_options_are_those_of_the_interface():
    setters = {name for name, _ in inspect.getmembers(llm_generation.Options) if name[0] != "_"}
    assert setters == {f"set_{name}" for name in llm.Options.__annotations__}
