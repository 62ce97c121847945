"""Structured answers and tools, as a real guest sees them."""

from tests.support.scripts import failure
from wasmllm_sdk import llm


def test_even_a_random_model_answers_with_an_instance(host):
    def script():
        from dataclasses import dataclass
        from enum import Enum
        from typing import Annotated

        class Size(Enum):
            SMALL = 1
            LARGE = "large"

        @dataclass
        class Part:
            size: Size
            place: tuple[bool, Annotated[int, {"minimum": 3, "maximum": 9}]]

        @dataclass
        class Order:
            note: Annotated[str, {"maxLength": 5}] | None
            parts: Annotated[list[Part], {"minItems": 1, "maxItems": 2}]
            earlier: Annotated[list["Order"], {"maxItems": 0}]

        orders = [llm.extract("tiny", "Order.", Order, seed=seed) for seed in range(10)]
        parts = [part for order in orders for part in order.parts]
        assert {type(order) for order in orders} == {Order}
        assert {part.size for part in parts} == set(Size)
        cut = failure(llm.extract, "tiny", "Order.", Order, max_tokens=3)
        return [part.place for part in parts], cut

    places, cut = host.run(script)
    assert all(type(place) is tuple and 3 <= place[1] <= 9 for place in places)
    assert isinstance(cut, llm.TooLongError)
    assert "max_tokens" in str(cut)


def test_a_tool_is_called_and_its_result_reaches_the_template(host):
    def script():
        from typing import Annotated, Literal

        def add(first: Literal[1, 2], second: Annotated[int, {"minimum": 10, "maximum": 20}]):
            """Add two numbers."""
            return {"the sum": first + second}

        messages = [{"role": "user", "content": "What is 2 + 15?"}]
        reply = llm.chat("smol", messages, tools=[add], tool_choice="required", temperature=0)
        messages += [reply.message, llm.call_tool(reply.tool_calls[0], [add])]
        forbidden = llm.chat("smol", "Add.", tools=[add], tool_choice="none", max_tokens=5)
        return reply, llm.detokenize("smol", llm.tokenize("smol", messages)), forbidden

    reply, rendered, forbidden = host.run(script)
    call = reply.tool_calls[0]
    assert (reply.finish_reason, reply.text, call.name) == ("tool_calls", "", "add")
    assert f'{{"the sum": {sum(call.arguments.values())}}}' in rendered
    assert f'"second": {call.arguments["second"]}' in rendered
    assert forbidden.tool_calls == []


def test_a_chat_that_cannot_be_answered_says_why(host):
    def script():
        return {
            "messages": failure(llm.chat, "tiny", []),
            "wizard": failure(llm.chat, "tiny", [llm.Message("wizard", "hi")]),
            "content": failure(llm.chat, "tiny", [{"role": "user", "content": None}]),
            "`role`": failure(llm.chat, "tiny", ["hi"]),
            "no tools": failure(llm.chat, "tiny", "hi", tool_choice="required"),
            "image": failure(llm.chat, "tiny", [llm.user(llm.Image(b"\x89PNG"), "What is it?")]),
        }

    errors = host.run(script)
    assert {word: error for word, error in errors.items() if word not in str(error)} == {}
    assert isinstance(errors["image"], llm.UnsupportedError)
