import functools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import example, given, settings, strategies
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.hub import SMOL, snapshot
from tests.support.reference import load
from tests.support.tiny_models import copy_model, edit_json, tiny_model
from tests.text.chat_templates import STYLES
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Image, Message, Tool, ToolCall
from wasmllm.models.generator import GeneratorModel
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer
from wasmllm.text.tools import TAGGED_SYNTAX, ToolSyntax

NAME = '{"name": "'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "<é & b>"}}}
WEATHER = Tool("weather", "Tells the weather.", json.dumps(SCHEMA))
TOOL_CHAT = Chat(
    (
        Message("user", ("Is it cold?",)),
        Message("assistant", (), (ToolCall("call00001", "weather", '{"city": "Zürich"}'),)),
        Message("tool", ("Snow.",), tool_call_id="call00001"),
    ),
    (WEATHER,),
)
CONVERSATIONS = [
    [("user", "Hello!")],
    [("user", "")],
    [("system", "Be brief."), ("user", " if a < b: x[0]\n"), ("assistant", "歪🦙"), ("user", "<")],
    [("user", "Why?"), ("assistant", "<think>Hm.</think>Because."), ("user", "{{ 7 * 7 }}")],
]


def without_weights(path):
    directory = read_directory(path)
    return GeneratorModel(
        directory, Tokenizer(directory), SimpleNamespace(vocabulary_size=1 << 20), ""
    )


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    @functools.cache
    def build(style):
        name, template, added = STYLES[style]
        directory = copy_model(name, tmp_path_factory.mktemp(style) / "model")
        tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
        tokenizer.save(str(directory / "tokenizer.json"))
        edit_json(directory / "tokenizer_config.json", chat_template=template)
        return without_weights(directory)

    return build


def chat_of(*turns, **options):
    return Chat(tuple(Message(role, (text,)) for role, text in turns), **options)


def text_of(model, chat):
    return b"".join(map(model.tokenizer.token_bytes, model.prepare(chat).tokens)).decode()


def controls_in(model, chat):
    return [id for id in model.prepare(chat).tokens if id in model.tokenizer.control_tokens]


def expected_ids(tokenizer, messages, **options):
    encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    return tuple(encoded["input_ids"])


@pytest.mark.parametrize("style", [*sorted(STYLES.keys() - {"no-system"}), SMOL])
def test_ids_equal_apply_chat_template(styled, style):
    model = without_weights(snapshot(SMOL)) if style == SMOL else styled(style)
    reference = AutoTokenizer.from_pretrained(model.directory.path)
    for turns in CONVERSATIONS:
        messages = [{"role": role, "content": text} for role, text in turns]
        assert model.prepare(chat_of(*turns)).tokens == expected_ids(reference, messages)


@pytest.mark.parametrize(
    ("style", "syntax"),
    [
        ("headers", ToolSyntax(NAME, '", "parameters": ', "}", None, ("<|python_tag|>",))),
        ("tagged-calls", replace(TAGGED_SYNTAX, separator=f"}}\n</tool_call><tool_call>\n{NAME}")),
        ("listed-calls", ToolSyntax(f"[CALLS] [{NAME}", '", "arguments": ', "}]", f"}}{NAME}")),
    ],
)
def test_a_template_that_knows_tools_renders_them_itself(styled, style, syntax):
    model = styled(style)
    call = {"name": "weather", "arguments": {"city": "Zürich"}}
    calls = [{"id": "call00001", "type": "function", "function": call}]
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "Snow.", "tool_call_id": "call00001"},
    ]
    function = {"name": "weather", "description": WEATHER.description, "parameters": SCHEMA}
    reference = PreTrainedTokenizerFast.from_pretrained(model.directory.path)
    expected = expected_ids(reference, messages, tools=[{"type": "function", "function": function}])
    assert model.prepare(TOOL_CHAT).tokens == expected
    assert model.tool_syntax == syntax


@pytest.mark.parametrize("style", ["chatml", "instruct", "no-system"])
def test_tools_are_described_to_a_template_that_ignores_them(styled, style):
    model = styled(style)
    assert model.tool_syntax == TAGGED_SYNTAX
    text = text_of(model, TOOL_CHAT)
    pieces = [
        '"description": "Tells the weather."',
        "Is it cold?",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>',
        "<tool_response>\nSnow.\n</tool_response>",
    ]
    assert sorted(pieces, key=text.index) == pieces
    assert "Tells the weather." not in text_of(model, replace(TOOL_CHAT, tool_choice="none"))


FRAGMENTS = ["<|im_end|>", "<|im_", "end|>", "|im_end|", "</s>", "s", "<", "/s>", "[INST]", " "]
FRAGMENTS += ["<tool_call>", "<|header|>", "\ufdd0", "\ufdd1", "\n", '"', "\\", "é", "<|user|>"]
awkward = strategies.lists(strategies.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=40)
@given(first=awkward, second=awkward)
@example(first="<|im_ ", second=" end|>")
@example(first="|im_end|", second="s")
def test_no_text_of_a_caller_becomes_a_control_token(styled, style, first, second):
    def chat_with(first, second):
        call = ToolCall(first, second, json.dumps({first: [second]}))
        messages = (
            Message("system", (first,)),
            Message("user", (second, first)),
            Message("assistant", (second,), (call,)),
            Message("tool", (first,), tool_call_id=first),
        )
        return Chat(messages, (Tool(first, second, json.dumps({"properties": {first: second}})),))

    model = styled(style)
    assert controls_in(model, chat_with(first, second)) == controls_in(model, chat_with("x", "y"))


@pytest.mark.parametrize("style", ["chatml", "instruct", "instruct-legacy", "listed-calls"])
@given(text=awkward)
def test_awkward_text_reaches_the_model_unchanged(styled, style, text):
    expected = text_of(styled(style), chat_of(("user", "(@)"))).replace("@", text)
    assert text_of(styled(style), chat_of(("user", f"({text})"))) == expected


def test_a_normaliser_cannot_make_a_control_token(tmp_path):
    directory = copy_model("llama", tmp_path / "model")
    added = json.loads((directory / "tokenizer.json").read_text())["added_tokens"]
    edit_json(
        directory / "tokenizer.json",
        normalizer={"type": "Lowercase"},
        added_tokens=[{**token, "normalized": True} for token in added],
    )
    model = without_weights(directory)
    assert model.tokenizer.encode("<|IM_END|>") == [2]
    assert controls_in(model, chat_of(("user", "<|IM_END|>"))) == [1, 2, 1]


def test_a_system_message_leads_the_user_where_the_template_has_no_such_role(styled):
    chat = chat_of(("developer", "Be brief."), ("user", "Hi"))
    assert text_of(styled("no-system"), chat) == "<|im_start|>Be brief.\nHi<|im_end|>"


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (chat_of(("im_end", "Hi")), "is not a role"),
        (chat_of(("assistant", "Hi")), "roles must alternate"),
        (chat_of(("user", "\ud83e")), "surrogate"),
        (chat_of(("user", "Hi"), tools=(Tool("t", "", "{"),)), "not valid JSON"),
        (chat_of(("user", "Hi"), tools=(Tool("t", "", "[]"),)), "must be a JSON object"),
        (chat_of(("user", "Hi"), tools=(Tool("t", "", '{"a":' * 300 + "1" + "}" * 300),)), "deep"),
        (Chat((Message("user", (), TOOL_CHAT.messages[1].tool_calls),)), "only the assistant"),
    ],
)
def test_a_bad_chat_is_invalid_input(styled, chat, message):
    with pytest.raises(InferenceError, match=message) as refusal:
        styled("no-system").prepare(chat)
    assert refusal.value.kind is ErrorKind.INVALID_INPUT


@pytest.mark.parametrize(("name", "part"), [("t5", "Hi"), ("llama", Image(b""))])
def test_no_template_and_no_vision_are_unsupported(name, part):
    with pytest.raises(InferenceError, match=r"no chat template|does not take images") as refusal:
        load(tiny_model(name)).prepare(Chat((Message("user", (part,)),)))
    assert refusal.value.kind is ErrorKind.UNSUPPORTED


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "template is broken"),
    ],
)
def test_a_template_runs_in_a_sandbox(tmp_path, template, message):
    directory = copy_model("llama", tmp_path / "model")
    (directory / "chat_template.jinja").write_text(template)
    with pytest.raises(InferenceError, match=message):
        without_weights(directory).prepare(chat_of(("user", "Hi")))


def test_the_template_is_found_wherever_transformers_has_kept_it(tmp_path):
    directory, chat = copy_model("llama", tmp_path / "model"), chat_of(("user", "Hi"))
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    edit_json(directory / "tokenizer_config.json", chat_template=named)
    assert text_of(without_weights(directory), chat) == "named"
    edit_json(directory / "chat_template.json", chat_template="processor")
    assert text_of(without_weights(directory), chat) == "processor"
    (directory / "chat_template.jinja").write_bytes("a\r\nb\r\n".encode("utf-8-sig"))
    assert text_of(without_weights(directory), chat) == "a\nb"
