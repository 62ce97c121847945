"""Models with attachments or recurrent state, crowded into an engine that must pre-empt them."""

import pytest
import torch
import transformers

from tests.models.tiny_vision import build_vision_model, noise, saved
from tests.support.engines import Driver, request
from tests.support.reference import load, transformers_model
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizers import CORPUS
from wasmllm.inference import Chat, Image, Message, Text

NEW_TOKENS = 24


def generate_crowded(model, prompts):
    driver = Driver(
        model, kv_pages=16, max_total_tokens=256, max_input_tokens=200, max_batch_prefill_tokens=24
    )
    numbers = [driver.submit(request(p, temperature=0, max_tokens=NEW_TOKENS)) for p in prompts]
    driver.finish()
    return [driver.result(number) for number in numbers]


def transformers_greedy(reference, model, tokens, **inputs):
    ids = torch.tensor([tokens])
    output = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=sorted(model.end_tokens),
        **inputs,
    )
    return tuple(output[0, 1 if reference.config.is_encoder_decoder else len(tokens) :].tolist())


@pytest.mark.parametrize("name", ["t5", "mpt", "mamba", "lfm2"])
def test_greedy_text_and_usage_equal_transformers(name):
    model, texts = load(tiny_model(name)), [*CORPUS[1:9], CORPUS[1]]
    auto_class = "AutoModelForSeq2SeqLM" if name == "t5" else "AutoModelForCausalLM"
    reference = transformers_model(tiny_model(name), auto_class)
    for text, result in zip(texts, generate_crowded(model, map(Text, texts)), strict=True):
        tokens = model.tokenizer.encode(text)
        assert result.tokens == transformers_greedy(reference, model, tokens)
        assert result.outcome.usage.prompt_tokens == len(tokens)


def test_each_chat_is_answered_from_its_own_image(tmp_path):
    model = load(build_vision_model(tmp_path / "model"))
    images = [noise(width, 20) for width in (40, 41, 40, 42)]
    chats = [Chat((Message("user", (Image(saved(image)), "What?")),)) for image in images]
    reference = transformers_model(model.directory.path, "AutoModelForImageTextToText")
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(model.directory.path)
    results = generate_crowded(model, chats)
    for image, chat, result in zip(images, chats, results, strict=True):
        pixels = processor(images=[[image]], return_tensors="pt")
        tokens = model.prepare(chat).tokens
        assert result.tokens == transformers_greedy(reference, model, tokens, **pixels)
    assert len({result.tokens for result in results}) > 1
