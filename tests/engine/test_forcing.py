"""A grammar may dictate text without end, and llguidance must not write it all out."""

import json

import pytest

from tests.support import hostile
from tests.support.engines import Driver, load, request
from tests.support.tiny_models import tiny_model
from wasmllm.engine.grammar import arguments_source, constraint_source
from wasmllm.inference import Chat, Choices, JsonSchema, Message, Regex, Tool

WORD = {"const": "x" * 1000}
DOUBLINGS = {
    str(n): {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 2, "minItems": 2} for n in range(40)
}


def is_forced(constraint):
    if isinstance(constraint, dict):
        constraint = JsonSchema(json.dumps(constraint))
    return "no_forcing" not in constraint_source(constraint)


@pytest.mark.parametrize(
    "constraint",
    [
        {"items": WORD, "minItems": 100},
        {"additionalProperties": WORD, "required": list(map(str, range(100)))},
        {"anyOf": [{"items": WORD}], "minItems": 100},
        {"$ref": "#/$defs/0", "$defs": DOUBLINGS | {"40": {"const": 0}}},
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {"type": "string", "pattern": "^a*$", "minLength": 50_000},
        {"const": [1e-300] * 200},
        Regex("(a{300}){300}"),
        Regex("(?x)a{50 000}"),
        Choices(("a", "b" * 50_000)),
    ],
    ids=lambda constraint: str(constraint)[:40],
)
def test_what_may_dictate_much_is_not_written_out(constraint):
    assert not is_forced(constraint)


def test_ordinary_constraints_keep_the_tokens_that_the_model_knows():
    fields = {"when": {"type": "string", "format": "date-time"}, "city": {"$ref": "#/$defs/city"}}
    cities = {"city": {"enum": [f"City {n}" for n in range(9000)]}}
    assert is_forced({"items": {"properties": fields}, "minItems": 3, "$defs": cities})
    assert is_forced(Regex(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}: .{1,90000}"))
    assert is_forced(Choices(("yes", "no")))


def test_a_dictation_without_end_is_still_enforced():
    driver = Driver(load(tiny_model()))
    text = driver.run(request(constraint=JsonSchema(hostile.dictation()), max_tokens=12)).text
    assert text[2:].startswith(', ["xxx')


def test_two_such_tools_make_one_grammar():
    schema = json.dumps({"properties": {"a": {"$ref": "#"}}})
    tools = (Tool("a", "", schema), Tool("b", "", schema))
    assert "no_forcing" in arguments_source(tools)
    chat = Chat((Message("user", ("?",)),), tools, "required")
    driver = Driver(load(tiny_model()), max_input_tokens=900, max_total_tokens=999)
    assert driver.run(request(chat, seed=0, max_tokens=90)).outcome.tool_calls
