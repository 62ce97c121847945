import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import backend_from, request
from tests.support.tiny_models import tiny_model
from wasmllm.backends.checks import check_prompt
from wasmllm.backends.prompts import as_chat, with_settings
from wasmllm.calls import Deadline
from wasmllm.config.models import ModelSettings
from wasmllm.inference import Chat, Message, Text, TokenizeRequest

HI = (Message("user", ("Hi",)),)
BRIEF = "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST]"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (" Hi\n", [("user", " Hi\n")]),
        ("[INST] Hi [/INST]\n", [("user", "Hi")]),
        ("[INST] Hi", [("user", "Hi")]),
        (BRIEF, [("system", "Be brief."), ("user", "Hi")]),
        (
            "<<SYS>>\r\nBe brief.<</SYS>>\r\n[INST]Hi[/INST]",
            [("system", "Be brief."), ("user", "Hi")],
        ),
        ("<<SYS>>Be brief.<</SYS>>\nHi", [("system", "Be brief."), ("user", "Hi")]),
        ("[INST]<<SYS>>Be brief.<</SYS>>[/INST]", [("user", "Be brief.")]),
        (
            "[INST] Hi [/INST] Hello. </s><s>[INST] Why? [/INST]",
            [("user", "Hi"), ("assistant", "Hello."), ("user", "Why?")],
        ),
        ("[INST] A [/INST][INST] B [/INST]", [("user", "A\nB")]),
        ("[INST] Hi [/INST] Well,", [("user", "Hi"), ("assistant", "Well,")]),
        ("What does [INST] mean?", [("user", "What does [INST] mean?")]),
        ("[INST] Say <<SYS>>a<</SYS>> [/INST]", [("user", "Say <<SYS>>a<</SYS>>")]),
    ],
)
def test_llama_2_prompts_become_messages(text, said):
    chat = as_chat(text)
    assert [(message.role, *message.content) for message in chat.messages] == said
    assert chat.continue_final_message == (said[-1][0] == "assistant")


@given(st.lists(st.sampled_from(["[INST]", "[/INST]", "<<SYS>>", "<</SYS>>", "<s>", "a", " "])))
def test_any_prompt_becomes_a_chat_that_keeps_its_words(parts):
    chat = as_chat("".join(parts))
    check_prompt(chat)
    assert sum(part.count("a") for each in chat.messages for part in each.content) == parts.count(
        "a"
    )


def test_a_prompt_of_very_many_turns_stays_within_the_limit_on_messages():
    check_prompt(as_chat("[INST]a[/INST]b" * 10_000))


def test_a_request_overrides_the_models_settings():
    settings = ModelSettings(thinking=False, thinking_budget=9, template_arguments={"a": 1, "b": 1})
    plain = with_settings(request(Chat(HI)), settings)
    assert (plain.prompt.thinking, plain.options.thinking_budget) == (False, 9)
    counted = TokenizeRequest(model="model", tenant="shop", prompt=Chat(HI))
    assert with_settings(counted, settings).prompt == plain.prompt

    chat = Chat(HI, thinking=True, template_arguments='{"b": 2}')
    own = with_settings(request(chat, thinking_budget=0), settings)
    assert (own.prompt.thinking, own.options.thinking_budget) == (True, 0)
    assert json.loads(own.prompt.template_arguments) == {"a": 1, "b": 2}
    by_argument = Chat(HI, template_arguments='{"enable_thinking": true}')
    assert with_settings(request(by_argument), settings).prompt.thinking is None
    assert with_settings(request(BRIEF), settings).prompt == Text(BRIEF)


def test_a_local_model_reads_the_messages_and_not_the_markers(tmp_path):
    table = f"path = {json.dumps(str(tiny_model()))}\nthreads = 1\n"
    own = 'prompt_format = "chat"\nthinking = false\ntemplate_arguments = { day = 2026-01-02 }'
    backend = backend_from(tmp_path, f"[models.raw]\n{table}[models.chat]\n{table}{own}")
    chat = Chat((Message("system", ("Be brief.",)), *HI))
    try:
        split, given = (
            backend.submit(request(prompt, model=model, max_tokens=1)).result(Deadline(60)).usage
            for model, prompt in [("chat", BRIEF), ("raw", chat)]
        )
        assert [status.names for status in backend.status()] == [("chat", "raw")]
    finally:
        backend.close()
    assert split == given
