import json
from dataclasses import replace

import pytest

from tests.engine.test_tool_calls import TOOLS, calls_of, cast, expected_calls
from tests.support.actors import actor
from tests.text.families import FAMILIES
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Choices, FinishReason, Message

WHY = Message("user", ("Why?",))
ASK = Chat((WHY,), thinking=True)
THOUGHT = "The ferry 🦙\n\nleft"
thinkers = pytest.mark.parametrize("name", ["qwen-3", "smollm-3", "qwq", "granite-3"])


def opening(name):
    """QwQ's template has opened the thought."""
    return "" if name == "qwq" else "<think>\n"


def thinking(name, answer):
    return f"{opening(name)}{THOUGHT}\n</think>\n\n{answer}"


def rambling(name, answer):
    """It thinks until it is stopped."""

    def lines(said):
        thought, closed, _ = said.partition("</think>")
        return f"{thought}{closed}\n\n{answer}" if closed else opening(name) + "the ferry " * 99

    return lines


@thinkers
def test_the_thought_is_kept_apart_from_the_answer(name):
    model, _ = cast(name)
    result = model.say(ASK, thinking(name, "Because."), stop=("ferry",))
    assert (result.thought, result.text) == (THOUGHT, "Because.")
    assert sum(bool(chunk.thought) for chunk in model.chunks) > 2
    usage = result.outcome.usage
    assert 4 < usage.reasoning_tokens < usage.generated_tokens == len(result.tokens)


@thinkers
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_budget_closes_the_thought_and_the_answer_follows(name, budget):
    result = cast(name)[0].say(ASK, rambling(name, "Because."), thinking_budget=budget)
    assert (result.text, result.outcome.finish_reason) == ("Because.", FinishReason.STOP)
    assert result.outcome.usage.reasoning_tokens == budget
    assert ("the ferry " * 9).startswith(result.thought)
    assert budget < 7 or "ferry" in result.thought


@pytest.mark.parametrize("name", ["qwen-3", "smollm-3", "qwq"])
@pytest.mark.parametrize(
    "switch", [{"thinking": False}, {"template_arguments": '{"enable_thinking": false}'}]
)
def test_switched_off_the_prompt_has_closed_the_thought(name, switch):
    model, chat = cast(name)[0], Chat((WHY,), **switch)
    assert model.prompt(chat).endswith("assistant\n<think>\n\n</think>\n\n")
    result = model.say(chat, "Because.")
    assert (result.thought, result.text, result.outcome.usage.reasoning_tokens) == (
        "",
        "Because.",
        0,
    )


def test_a_model_that_thinks_against_the_switch_is_stopped_at_once():
    model, _ = cast("granite-3")
    assert "Think inside" in model.prompt(ASK)
    result = model.say(replace(ASK, thinking=False), rambling("granite-3", "Because."))
    assert (result.thought, result.text) == ("", "Because.")


@thinkers
def test_constraints_bind_the_answer_only(name):
    model, lines = cast(name)
    result = model.say(ASK, thinking(name, "Maybe"), constraint=Choices(("May", "No")))
    assert (result.thought, result.text) == (THOUGHT, "May")
    required = replace(ASK, tools=TOOLS, tool_choice="required")
    result = model.say(required, thinking(name, lines))
    assert (result.thought, result.text, calls_of(result)) == (THOUGHT, "", expected_calls(name))


def test_the_token_that_ends_a_plain_tag_may_begin_the_answer():
    granite = FAMILIES["granite-3"]
    model = actor(replace(granite, control_tokens=f"{granite.control_tokens} ><"))
    result = model.say(ASK, "<think>Hm</think><response>So")
    assert model.tokenizer.raw.token_to_id("><") in result.tokens
    assert (result.thought, result.text) == ("Hm", "<response>So")


@pytest.mark.parametrize(
    ("name", "switch"), [("qwen-2.5", None), ("qwen-2.5", True), ("granite-3", False)]
)
def test_a_mask_offers_no_thought_to_a_model_that_is_not_meant_to_think(name, switch):
    family = FAMILIES[name]
    model = actor(replace(family, control_tokens=f"{family.control_tokens} <think> </think>"))
    chat = replace(ASK, thinking=switch)
    result = model.say(chat, "<think>Hm", constraint=Choices(("No",)), max_tokens=3)
    assert (result.text, result.outcome.finish_reason) == ("No", FinishReason.STOP)


def test_a_call_inside_the_thought_is_only_a_thought():
    model, lines = cast("qwen-3")
    result = model.say(replace(ASK, tools=TOOLS), f"<think>{lines}</think>No.")
    assert (result.thought, result.text, calls_of(result)) == (lines, "No.", [])


def test_an_answer_that_has_to_fit_cannot_end_inside_the_thought():
    model, _ = cast("qwen-3")
    result = model.say(ASK, "<think>Hm", constraint=Choices(("No",)), thinking_budget=9)
    assert (result.text, result.outcome.finish_reason) == ("No", FinishReason.STOP)


@thinkers
def test_a_limit_inside_the_thought_leaves_no_answer(name):
    result = cast(name)[0].say(ASK, rambling(name, "Because."), max_tokens=20)
    assert (result.text, result.outcome.finish_reason) == ("", FinishReason.LENGTH)
    assert result.thought.startswith("the ferry")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-2.5", "<think>Hm</think> So."),
        ("qwen-3", "<think>Hm</think> So."),
        ("granite-3", "So <think>Hm</think>"),
        ("granite-3", " <thin ice"),
        ("granite-3", "<thi"),
    ],
)
def test_a_tag_that_is_only_text_opens_no_thought(name, text):
    result = cast(name)[0].say(ASK, text, spelled=True)
    assert (result.thought, result.text, result.outcome.usage.reasoning_tokens) == ("", text, 0)


def test_a_past_thought_goes_to_the_template():
    past = Message("assistant", ("Because.",), thought="Hm </think>")
    model, chat = cast("qwen-3")[0], Chat((WHY, past, WHY))
    assert "<think>\nHm </think>\n</think>\n\nBecause." in model.prompt(chat)
    closing = model.tokenizer.raw.token_to_id("</think>")
    assert model.model.prepare(chat).tokens.count(closing) == 1


@pytest.mark.parametrize("name", ["qwen-3", "llama-3", "gemma-3", "mistral-nemo"])
def test_the_final_message_is_continued(name):
    model, _ = cast(name)
    chat = Chat((WHY, Message("assistant", ("Because the",))), continue_final_message=True)
    assert model.prompt(chat).endswith("Because the")
    assert model.say(chat, " ferry left.").text == " ferry left."


def test_a_thought_can_be_continued():
    chat = Chat((WHY, Message("assistant", ("<think>Let me",))), continue_final_message=True)
    result = cast("smollm-3")[0].say(chat, " see</think>\nSo.")
    assert (result.thought, result.text) == ("see", "So.")


def test_template_arguments_reach_the_template():
    chat = Chat((WHY,), template_arguments=json.dumps({"documents": [{"text": "A timetable."}]}))
    assert "A timetable." in cast("granite-3")[0].prompt(chat)


@pytest.mark.parametrize(
    "arguments", ['{"messages": []}', '{"eos_token": ""}', '{"enable_thinking": "no"}', "[]"]
)
def test_template_arguments_that_make_no_sense_are_refused(arguments):
    with pytest.raises(InferenceError, match="template argument") as refusal:
        cast("qwen-3")[0].prompt(Chat((WHY,), template_arguments=arguments))
    assert refusal.value.kind is ErrorKind.INVALID_INPUT
