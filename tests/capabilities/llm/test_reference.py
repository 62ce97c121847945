"""A real guest on a real model in float32, against transformers."""

import pytest

from tests.support.hub import SMOL, snapshot
from tests.support.scripts import open_host
from wasmllm_sdk import llm
from wasmllm_sdk._bindings.imports import spin_llm

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    models = {"smol": {"path": snapshot(SMOL), "dtype": "float32", "threads": 1}}
    with open_host(tmp_path_factory.mktemp("float32"), models) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Beside other tests, torch's threads spend their time waiting for each other.
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(snapshot(SMOL))
    model = AutoModelForCausalLM.from_pretrained(snapshot(SMOL), dtype="float32")

    def generate(prompt, **options):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt"
            )
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, **options)[0, length:].tolist()
        return tokenizer.decode(tokens, skip_special_tokens=True), length, tokens

    return generate


def test_greedy_text_and_counts_are_those_of_transformers(host, reference):
    def script(prompt, chat):
        return (
            llm.infer("smol", prompt, max_tokens=20, temperature=0),
            llm.chat("smol", chat, max_tokens=20, temperature=0),
            spin_llm.infer("smol", prompt, spin_llm.InferencingParams(20, 1.0, 0, 0.0, 0, 1.0)),
        )

    prompt, chat = "Once upon a time", [{"role": "user", "content": QUESTION}]
    completed, answered, spin = host.run(script, prompt, chat)
    for result, given, reason in ((completed, prompt, "length"), (answered, chat, "stop")):
        text, length, tokens = reference(given, max_new_tokens=20)
        assert (result.text, result.tokens, result.finish_reason) == (text, tokens, reason)
        assert result.usage == llm.Usage(length, len(tokens))
    assert (spin.text, llm.Usage(**vars(spin.usage))) == (completed.text, completed.usage)


@pytest.mark.parametrize("prompt", ["The sea is", [{"role": "user", "content": QUESTION}]])
def test_the_examples_beam_search_is_that_of_transformers(host, reference, prompt):
    def script(prompt):
        search = globals()["beam_search"]
        greedy = llm.infer("smol", prompt, max_tokens=10, temperature=0).tokens
        return search(llm.Context("smol", prompt), width=3, max_tokens=10), greedy

    found, greedy = host.run(script, prompt, example="beam-search")
    assert found == reference(prompt, max_new_tokens=10, num_beams=3, early_stopping=True)[2]
    assert found != greedy or not isinstance(prompt, str)
