import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime
from enum import Enum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm_sdk import llm
from wasmllm_sdk.llm._schema import from_json
from wasmllm_sdk.testing import FakeLlm


class Colour(Enum):
    RED = "red"
    GREEN = 2


@dataclass
class Leaf:
    colour: Colour
    place: tuple[int, str]


@dataclass
class Tree:
    name: str
    kind: Literal["oak", "elm"]
    height: int | float | None
    leaves: tuple[Leaf, ...]
    tags: dict[str, bool]
    either: Leaf | list[int] | str
    branches: list["Tree"] = field(default_factory=list)


leaves = st.builds(Leaf)
plain_fields = {
    "height": st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    "leaves": st.lists(leaves, max_size=2).map(tuple),
}
trees = st.recursive(
    st.builds(Tree, **plain_fields),
    lambda inner: st.builds(Tree, **plain_fields, branches=st.lists(inner, max_size=2)),
    max_leaves=4,
)


@given(trees)
def test_an_instances_json_fits_the_schema_and_comes_back_as_it_was(tree):
    value = json.loads(json.dumps(asdict(tree), default=lambda member: member.value))
    jsonschema.Draft202012Validator(llm.json_schema(Tree)).validate(value)
    restored = from_json(Tree, value)
    assert restored == tree
    assert type(restored.height) is type(tree.height)


@pytest.mark.parametrize(
    "value",
    [
        {"colour": "blue", "place": [1, "a"]},
        {"colour": "red", "place": [1]},
        {"colour": "red", "place": [1, "a", 2]},
        {"colour": "red", "place": [True, "a"]},
        {"colour": "red", "place": [1.5, "a"]},
        {"colour": "red"},
        {"colour": "red", "place": [1, "a"], "more": 1},
        [],
    ],
)
def test_what_the_schema_refuses_is_no_instance(value):
    assert not jsonschema.Draft202012Validator(llm.json_schema(Leaf)).is_valid(value)
    with pytest.raises(ValueError, match=r"not a|takes|zip"):
        from_json(Leaf, value)


def test_annotations_add_a_description_and_keywords():
    schema = llm.json_schema(Annotated[list[Any], "Anything.", {"maxItems": 2}])
    assert schema == {"type": "array", "items": {}, "description": "Anything.", "maxItems": 2}


def test_a_field_with_a_default_is_optional():
    assert "branches" not in llm.json_schema(Tree)["required"]


@pytest.mark.parametrize("kind", [bytes, set[int], dict[int, str], list[complex]])
def test_a_type_without_a_json_form_is_named(kind):
    with pytest.raises(TypeError, match="no JSON form"):
        llm.json_schema(kind)


class Booking(TypedDict):
    day: date
    starts: "NotRequired[datetime]"
    guests: Annotated[NotRequired[list[str]], "Their names"]


def test_a_typed_dict_with_dates_is_extracted():
    with FakeLlm('{"day": "2024-02-29", "starts": "2024-02-29t19:30:00z"}') as fake:
        booking = llm.extract("any", "Book it", Booking)
    starts = datetime(2024, 2, 29, 19, 30, tzinfo=UTC)
    assert booking == {"day": starts.date(), "starts": starts}
    schema = llm.json_schema(Booking)
    assert (schema["required"], len(fake.requests)) == (["day"], 1)
    assert schema["properties"]["day"] == {"type": "string", "format": "date"}
    assert schema["properties"]["guests"]["description"] == "Their names"
