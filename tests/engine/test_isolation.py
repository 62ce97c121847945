"""Input that a library would not survive, and input that must read the same in either place."""

import datetime
import enum
import io
import json
import os
import re
import sys
import threading
import time
from contextlib import closing, suppress

import numpy as np
import PIL.Image
import psutil
import pydantic
import pytest

from tests.support import hostile
from tests.support.engines import load
from tests.support.gguf_files import converted
from tests.support.server import eventually
from tests.support.tiny_models import tiny_model
from wasmllm.backends.checks import MAX_PROMPT_BYTES
from wasmllm.config.models import ModelSettings
from wasmllm.engine.encoding import EncoderEngine
from wasmllm.engine.grammar import arguments_source, constraint_source
from wasmllm.engine.isolation import BoundedWorkplace, Isolation
from wasmllm.engine.light import is_light_grammar, is_light_text
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Chat,
    Choices,
    EmbedRequest,
    Image,
    JsonSchema,
    Message,
    Regex,
    RerankRequest,
    Text,
    TokenizeRequest,
    Tool,
)
from wasmllm.models.translation import translate
from wasmllm.text.images import decode_image

LONG = "The ferry left the harbour at <s> seven, 歪. " * 2000
PLAIN = {
    "type": "object",
    "title": "Order",
    "properties": {
        "pattern": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "sizes": {"type": "array", "items": {"type": "string", "enum": ["S", "M"]}},
    },
    "required": ["sizes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model():
    return load(tiny_model())


@pytest.fixture(scope="module")
def isolation(model):
    with closing(Isolation(lambda: model)) as isolation:
        yield isolation


@pytest.fixture
def workplace(isolation):
    return BoundedWorkplace(isolation, "shop")


def chat(text="Hi", **more):
    return Chat((Message("user", (text,)),), **more)


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", compress_level=1, **options)
    return file.getvalue()


def test_ordinary_input_is_light():
    tools = (Tool("order", "Orders.", json.dumps(PLAIN)), Tool("wait", "", ""))
    assert is_light_text(chat(LONG[:9000], tools=tools, template_arguments='{"a": true}'))
    grammars = [tools, JsonSchema(json.dumps(PLAIN)), Choices(("a", "b")), Regex(r"[A-Z]{2}\d+")]
    assert all(map(is_light_grammar, grammars))


def test_pydantics_references_are_light_while_they_stay_small_written_out():
    class Line(pydantic.BaseModel):
        size: enum.Enum("Size", {"S": "s", "M": "m"}) = pydantic.Field(description="Of a shirt")

    class Order(pydantic.BaseModel):
        lines: list[Line] = pydantic.Field(min_length=1, max_length=20)
        discount: float = pydantic.Field(ge=0, lt=0.5)
        due: datetime.date
        gift: Line | None = None

    assert is_light_grammar(JsonSchema(json.dumps(Order.model_json_schema())))
    twice = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(10)}
    schemas = [
        json.loads(hostile.reference_chain(30)),
        {"$ref": "#/$defs/0", "$defs": twice | {"10": {}}},
        {"$defs": {"a": {"items": {"$ref": "#/$defs/a"}}}},
        {"$ref": "#/$defs/a", "type": "object", "$defs": {"a": {}}},
        {"$ref": "#/$defs/a/default", "$defs": {"a/default": {}, "a": {"default": {}}}},
    ]
    assert not any(is_light_grammar(JsonSchema(json.dumps(schema))) for schema in schemas)


def test_what_can_multiply_is_not_light():
    deep = '{"items":' * 20 + "{}" + "}" * 20
    texts = [
        "😀" * 20_000,
        "\ufdfa" * 20_000,
        Chat((Message("user", (Image(b""),) * 20_000),)),
        ("a" * 40_000,) * 2,
        (0,) * 20_000,
        chat(template_arguments='{"times": 1e9}'),
        chat(tools=(Tool("a", "", deep),)),
        Chat(chat().messages * 300),
    ]
    assert not any(map(is_light_text, texts))
    schemas = [
        {"$ref": "#"},
        {"properties": {"a": {"pattern": "a"}}},
        {"items": {"minItems": 10**9}},
        {"minimum": 1e-300},
        {"anyOf": [{"maxLength": n} for n in range(100)]},
        {"type": "string", "format": "uri", "minLength": 99},
        {"anyOf": [{}], "properties": {}},
        {"enum": [1], "const": 1},
        json.loads(deep),
    ]
    assert not any(is_light_grammar(JsonSchema(json.dumps(schema))) for schema in schemas)
    assert not any(
        map(is_light_grammar, [Regex("(a{99}){99}"), Regex("a?" * 200), Regex("(?x)a{9 9}")])
    )


@pytest.mark.parametrize("prompt", [Text(LONG), chat(LONG)], ids=["text", "chat"])
def test_a_long_prompt_has_the_same_tokens_in_another_process(model, workplace, prompt):
    assert model.prepare(prompt, workplace) == model.prepare(prompt)


def test_the_longest_prose_is_counted(model, workplace):
    sentence = " The ferry left the harbour at seven, and the town behind it was still asleep."
    times = MAX_PROMPT_BYTES // len(sentence)
    request = TokenizeRequest(model="m", tenant="t", prompt=Text(sentence * times))
    assert translate(model, request, workplace) == tuple(model.tokenizer.encode(sentence)) * times


def test_a_gguf_files_template_is_found_in_another_process(tmp_path):
    model = load(converted().write(tmp_path / "model.gguf"))
    with closing(Isolation(lambda: model)) as isolation:
        assert model.prepare(chat(LONG), BoundedWorkplace(isolation, "t")) == model.prepare(
            chat(LONG)
        )


@pytest.mark.parametrize("name", ["bert", "bert-reranker"])
def test_a_large_batch_has_the_same_tokens_in_groups_and_in_another_process(name):
    model, texts = load(tiny_model(name)), ("a", LONG, *(LONG[:n] for n in range(1, 9000, 400)))
    if model.reranks:
        request = RerankRequest(model="m", tenant="t", query="When?", documents=texts)
        expected = model.prepare_pairs("When?", texts)
    else:
        request, expected = EmbedRequest(model="m", tenant="t", texts=texts), model.prepare(texts)
    with closing(Isolation(lambda: model)) as isolation:
        engine = EncoderEngine(model, ModelSettings(), {})
        job = engine.prepare(0, request, None, BoundedWorkplace(isolation, "t"))
    assert job.inputs == [input for input, _ in expected]


def test_a_schema_is_compiled_apart_once_for_each_tenant(isolation, monkeypatch):
    forks, fork = [], isolation.plain.fork
    monkeypatch.setattr(isolation.plain, "fork", lambda: forks.append(1) or fork())
    schema = JsonSchema(hostile.reference_chain(50))
    for tenant in "aab":
        source = BoundedWorkplace(isolation, tenant).grammar(constraint_source, schema)
        assert source == constraint_source(schema)
    assert len(forks) == 2


def test_a_refusal_comes_back_as_it_is(workplace):
    tool = Tool("pick", "", '{"properties": {"a": {"uniqueItems": true}}}', strict=True)
    with pytest.raises(InferenceError, match="the tool `pick` has a `uniqueItems`"):
        workplace.grammar(arguments_source, (tool,))


def devour(model, text):
    return len(bytes(1 << 30) + text.encode())


def crash(model, text):
    os.abort()


def backtrack(model, text):
    """It never lets go of the GIL."""
    return re.match("(a*)*b", "a" * 99)


@pytest.fixture(scope="module")
def with_these_tasks(model):
    with pytest.MonkeyPatch.context() as patch, closing(Isolation(lambda: model)) as isolation:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        yield isolation


@pytest.mark.parametrize("task", [devour, crash, backtrack])
def test_the_limits_hold_whatever_a_library_does(model, with_these_tasks, task):
    with pytest.raises(InferenceError, match="5 s of a core, 352 MiB of memory") as refusal:
        BoundedWorkplace(with_these_tasks, "shop").read(task, model, LONG)
    assert refusal.value.kind is ErrorKind.TOO_LONG


def test_work_stops_with_its_request_though_it_holds_the_gil(model, with_these_tasks):
    workplace, spent = BoundedWorkplace(with_these_tasks, "shop"), []

    def stop_once_busy():
        [process] = eventually(lambda: [p for p in hostile.forked() if p.cpu_times().user > 0.3])
        workplace.stop()
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE:
                spent.append(process.cpu_times().user)
                time.sleep(0.02)

    (stopper := threading.Thread(target=stop_once_busy)).start()
    with pytest.raises(InferenceError, match="has ended"):
        workplace.read(backtrack, model, LONG)
    stopper.join()
    assert max(spent, default=0) < 4, "it ran until its own limit"


def test_an_image_is_decoded_apart_to_the_same_pixels(workplace):
    data = png(PIL.Image.effect_noise((90, 50), 60).convert("P"), transparency=3)
    assert workplace.image(data, 64).tobytes() == decode_image(data, 64).tobytes()


def test_an_image_of_one_column_is_refused(workplace):
    with pytest.raises(InferenceError, match="a side of more than 65535 pixels"):
        workplace.image(hostile.blank_png(1, 60_000_000), 2048)


def test_the_largest_image_fits_the_limits(workplace):
    image = workplace.image(hostile.blank_png(8000, 8000, transparent=True), 2048)
    assert (image.size, image.getextrema()) == ((2667, 2667), ((255, 255),) * 3)


def test_a_large_image_shrinks_in_strips_as_it_would_whole():
    pixels = np.random.default_rng(0).integers(0, 256, (2101, 2003), np.uint8)
    image, exif = PIL.Image.fromarray(pixels), PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    expected = image.convert("RGB").reduce(4).rotate(-90, expand=True)
    assert decode_image(png(image, exif=exif), 512).tobytes() == expected.tobytes()
