"""Schemas as pydantic and zod write them. Each library judges what the grammar lets through."""

import datetime
import enum
import functools
import ipaddress
import json
import os
import pathlib
import subprocess
import uuid
from typing import Annotated, Any, Literal, Union

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer
from pydantic import Field

from tests.support.engines import load
from tests.support.guests import CACHE
from tests.support.tiny_models import tiny_model
from wasmllm.engine.grammar import Grammar, load_vocabulary
from wasmllm.engine.schemas import json_rule
from wasmllm.errors import InferenceError

ZOD = "zod@4.6.7"
ZOD_TYPES = pathlib.Path(__file__).with_name("zod_types.mjs")
EXAMPLES = int(os.environ.get("WASMLLM_SCHEMA_EXAMPLES", "40"))


@functools.cache
def alphabet():
    """A vocabulary, its spellings, and odds for each token that make a text end before long."""
    model = load(tiny_model())
    spellings = [model.tokenizer.token_bytes(id) for id in range(model.vocabulary_size)]
    odds = [60 if each in b'"]},' else 1 / len(each) ** 3 for each in spellings]
    return load_vocabulary(model), spellings, np.array(odds)


def written(schema, seed, *, strict):
    """Arguments from a model that picks at random among the tokens that are allowed."""
    vocabulary, spellings, odds = alphabet()
    rule = json_rule(json.dumps(schema), "the tool", strict=strict, for_tool=True)
    grammar, random, text = Grammar(vocabulary, f"start: {rule}"), np.random.default_rng(seed), b""
    while not grammar.finished:
        mask = np.unpackbits(np.frombuffer(grammar.allowed(), np.uint8), bitorder="little")
        chances = odds * mask[: len(odds)]
        token = int(random.choice(len(odds), p=chances / chances.sum()))
        grammar.accept(token)
        text += spellings[token]
    return text.decode()


def strictly(schema, seeds):
    """What a strict tool is called with. Nothing, if it is refused by the name of a keyword."""
    assert isinstance(json.loads(written(schema, 0, strict=False)), dict)
    try:
        texts = [written(schema, seed, strict=True) for seed in seeds]
    except InferenceError as refusal:
        assert f'"{str(refusal).split("`")[1]}":' in json.dumps(schema)  # noqa: PT017
        return []
    return texts


class Colour(enum.Enum):
    RED = "red"
    GREY = "gris é"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"]


class Chain(pydantic.BaseModel):
    next: "Chain | None" = None


ENFORCED = [
    *(str, int, float, bool, None, Any, Colour, Chain, Literal["a", 1, None], dict, list),
    *(datetime.date, datetime.datetime, datetime.time, uuid.UUID, pydantic.UUID4),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.PositiveInt),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[int, Field(gt=-7, le=1000, multiple_of=7)],
    Annotated[float, Field(gt=-0.5, lt=2.25)],
    Annotated[str, Field(min_length=2, max_length=5, description='"Quoted" \\ 🦙')],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    Annotated[str, Field(pattern=",+")],
    dict[Colour, bool],
    dict[Annotated[str, Field(pattern="^k[0-9]$")], bool],
]
BEYOND = [
    set[int],
    frozenset[Colour],
    pathlib.Path,
    bytes,
    pydantic.SecretStr,
    dict[uuid.UUID, int],
]


def model_of(fields, extra="ignore"):
    declared = {
        f"field_{at}": (kind, Field(... if is_required else None, alias=f"{name}{at}"))
        for at, (name, kind, is_required) in enumerate(fields)
    }
    return pydantic.create_model("Model", __config__={"extra": extra}, **declared)


def models(kinds):
    names = st.sampled_from(["a", "type", "properties", "$ref", 'é "/~'])
    fields = st.lists(st.tuples(names, kinds, st.booleans()), min_size=1, max_size=4)
    return st.builds(model_of, fields, st.sampled_from(["ignore", "forbid", "allow"]))


def containers(kinds):
    return st.one_of(
        kinds.map(lambda kind: list[kind]),
        kinds.map(lambda kind: Annotated[list[kind], Field(min_length=1, max_length=2)]),
        kinds.map(lambda kind: dict[str, kind]),
        st.tuples(kinds, kinds).map(lambda pair: tuple[pair]),
        st.tuples(kinds, kinds).map(lambda pair: Union[pair]),  # noqa: UP007
        models(kinds),
    )


def check(model, seeds):
    schema = model.model_json_schema()
    texts = strictly(schema, seeds)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        model.model_validate_json(text)
    return texts


@pytest.mark.parametrize("kind", ENFORCED + BEYOND, ids=lambda kind: str(kind)[:50])
def test_each_of_pydantics_types_is_enforced_or_refused_by_name(kind):
    assert bool(check(model_of([("a", kind, True)]), range(EXAMPLES // 10))) == (kind in ENFORCED)


@settings(max_examples=EXAMPLES)
@given(models(st.recursive(st.sampled_from(ENFORCED + BEYOND), containers, max_leaves=4)))
def test_no_pydantic_model_fails_as_a_tool_and_a_strict_one_validates(model):
    check(model, range(2))


def zod(**arguments):
    """With no calls, the schema of each type; with calls, what zod finds wrong with them."""
    folder = CACHE / ZOD
    if not (folder / "package-lock.json").exists():
        subprocess.run(["npm", "install", "--no-audit", "--prefix", folder, ZOD], check=True)
    command = ["node", "--input-type=module", "--eval", ZOD_TYPES.read_text(encoding="utf-8")]
    given = json.dumps(arguments).encode()
    return json.loads(subprocess.check_output(command, cwd=folder, input=given))


def test_no_zod_type_fails_as_a_tool_and_a_strict_one_validates():
    calls = [
        (name, strictly(schema, range(EXAMPLES // 20)))
        for name, schemas in zod().items()
        for schema in schemas
    ]
    assert zod(calls=calls) == []
    assert {name for name, texts in calls if not texts} == {"lookAhead", "duration"}


@pytest.mark.parametrize("rule", [{"const": 2**53 + 1}, {"enum": [1, 2**53 + 1]}])
def test_a_number_that_would_be_rounded_is_left_to_the_model(rule):
    source = json_rule(json.dumps({"type": "integer", **rule}), "it", strict=False)
    assert Grammar(LLTokenizer("byte"), f"start: {source}").fits_after(str(2**53 + 1))
