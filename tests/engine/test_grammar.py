import json
import re

import jsonschema
import pytest

from tests.support.engines import Driver, load, request
from tests.support.hub import SMOL, snapshot
from tests.support.stand_ins import reciting, tokenizer_of
from tests.support.tiny_models import tiny_model
from wasmllm.errors import ErrorKind
from wasmllm.inference import Chat, Choices, FinishReason, JsonSchema, Message, Regex, Tool
from wasmllm.text.tools import TAGGED_SYNTAX, ToolSyntax


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 8}
SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "triste ☹", None, 3]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"type": "number", "minimum": -1, "maximum": 1}, "maxItems": 3},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    {"anyOf": [record(a={"const": 1}), record(b={"type": "null"}), SHORT]},
    {"$defs": {"leaf": record(v={"type": "boolean"})}} | record(x={"$ref": "#/$defs/leaf"}),
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"type": "array", "prefixItems": [SHORT, {"type": "integer"}], "items": False, "minItems": 2},
    record(story={"type": "string", "minLength": 150}),
]
WEATHER = Tool("weather", "The weather in a city.", json.dumps(record(city=SHORT)))
LEAF = Tool("leaf.set", "Sets a leaf.", json.dumps(SCHEMAS[6]))
CALL = '{"name": "weather", "arguments": {"city": "Paris"}}'


def chat(text="What is the weather in Paris?", **more):
    return Chat((Message("user", (text,)),), **more)


def test_200_sampled_generations_validate_or_say_that_they_were_cut_short():
    driver = Driver(load(snapshot(SMOL), threads=2))
    prompt = chat("Answer in JSON.")
    alone = driver.run(request(prompt, seed=1, max_tokens=4))
    constrained, free = {}, []
    for seed in range(200):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        constraint = JsonSchema(json.dumps(schema))
        number = driver.submit(request(prompt, seed=seed, max_tokens=20, constraint=constraint))
        constrained[number] = schema
        if seed % 10 == 0:
            free.append(driver.submit(request(prompt, seed=1, max_tokens=4)))
    driver.finish()

    finished = 0
    for number, schema in constrained.items():
        result = driver.result(number)
        if result.outcome.finish_reason is FinishReason.STOP:
            jsonschema.validate(json.loads(result.text), schema)
            finished += 1
        else:
            assert (result.outcome.finish_reason, len(result.tokens)) == (FinishReason.LENGTH, 20)
    assert 120 <= finished < 200
    assert all(driver.result(number) == alone for number in free)


@pytest.mark.parametrize("name", ["llama", "llama-sentencepiece", "gpt2", "t5"])
def test_regexes_and_choices_hold_for_a_random_model(name):
    driver = Driver(load(tiny_model(name)))
    choices = ("yes", " no", 'a "b"', "yes, sir")
    for seed in range(8):
        prompt = chat() if seed % 2 and name != "t5" else "Say"
        assert driver.run(request(prompt, seed=seed, constraint=Choices(choices))).text in choices
        text = driver.run(request(prompt, seed=seed, constraint=Regex(r" ?[a-c]{2}/[0-9]"))).text
        assert re.fullmatch(r" ?[a-c]{2}/[0-9]", text)


@pytest.mark.parametrize(
    "constraint",
    [
        JsonSchema("{"),
        JsonSchema("[]"),
        JsonSchema("false"),
        JsonSchema('{"const": NaN}'),
        JsonSchema('{"enum": [1, {"id": 1234567890123456789}]}'),
        JsonSchema('{"const": 1e300}'),
        JsonSchema('{"type": "strnig"}'),
        JsonSchema('{"$ref": "#/missing"}'),
        JsonSchema('{"type": "integer", "minimum": 2, "maximum": 1}'),
        JsonSchema('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}'),
        JsonSchema('{"items":' * 5000 + "{}" + "}" * 5000),
        JsonSchema('{"items":' * 300 + "{}" + "}" * 300),
        Regex("(unclosed"),
        Regex("(?=ahead)"),
    ],
    ids=lambda constraint: str(constraint)[:60],
)
def test_a_bad_constraint_fails_its_own_request_alone(constraint):
    driver = Driver(load(tiny_model()))
    good = driver.submit(request(seed=0, constraint=Choices(("歪\x7f\n",))))
    bad = driver.submit(request(constraint=constraint))
    driver.finish()
    assert driver.endings[bad].kind is ErrorKind.INVALID_INPUT
    assert driver.result(good).text == "歪\x7f\n"


def test_required_tool_calls_fit_their_schemas_whatever_the_model_wants():
    driver = Driver(load(tiny_model()), max_input_tokens=500, kv_pages=2000)
    schemas = {tool.name: json.loads(tool.parameters) for tool in (WEATHER, LEAF)}
    called = []
    for seed in range(20):
        tool = (WEATHER, LEAF)[seed % 2]
        result = driver.run(request(chat("?", tools=(tool,), tool_choice="required"), seed=seed))
        assert result.text == ""
        for call in result.outcome.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            called.append(call.name)
    assert set(called) == set(schemas)


def called(model, **options):
    result = Driver(model).run(request(chat(tools=(WEATHER, LEAF)), temperature=0, **options))
    calls = [(call.name, json.loads(call.arguments)) for call in result.outcome.tool_calls]
    return result.text, calls, result.outcome.finish_reason


def by_letter(text):
    return [token for letter in text for token in tokenizer_of("llama").encode_fragment(letter)]


PARIS = ("weather", {"city": "Paris"})


def test_text_is_free_until_the_model_opens_a_call():
    model = reciting("No <tool_ needed <", tool_syntax=TAGGED_SYNTAX)
    assert called(model) == ("No <tool_ needed <", [], FinishReason.STOP)


@pytest.mark.parametrize(
    ("syntax", "script", "count"),
    [
        (TAGGED_SYNTAX, f"<tool_call>\n{CALL}\n</tool_call>", 1),
        (TAGGED_SYNTAX, f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", 2),
        (ToolSyntax('<image>[{"name": "', '", "arguments": ', "}]"), f"<image>[{CALL}]", 1),
    ],
)
def test_calls_are_taken_out_of_the_text(syntax, script, count):
    model = reciting([], tool_syntax=syntax)
    tokenizer, wanted = model.tokenizer, f"Wait. {script}".encode()
    spell = tokenizer.token_bytes

    def logits_after(tokens):
        rest = wanted.removeprefix(b"".join(map(spell, tokens[1:])))
        row = [len(spell(id)) * rest.startswith(spell(id)) for id in range(512)]
        row[tokenizer.named_id("eos_token")] = 0.5
        return row

    model.runner.logits_after = logits_after
    assert called(model) == ("Wait. ", [PARIS] * count, FinishReason.TOOL_CALLS)


def test_a_call_that_is_cut_short_is_not_reported():
    model = reciting(by_letter(f"<tool_call>\n{CALL}"), tool_syntax=TAGGED_SYNTAX)
    assert called(model, max_tokens=16) == ("", [], FinishReason.LENGTH)
