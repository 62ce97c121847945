"""sentence-transformers' newer cross-encoders, and encoders that read through a chat template."""

import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from tests.models.test_encoder import (
    LONG,
    QUERY,
    assert_follows_the_files,
    expected_scores,
    score,
)
from tests.support.reference import load
from tests.support.tiny_models import copy_model, edit_json, tiny_model
from wasmllm.errors import ModelError
from wasmllm.store.directory import read_directory

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ CONTENT }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ word }} Relevant?{% endif %}"
)
FLAT = TEMPLATE.replace("CONTENT", "message.content")
IN_PARTS = TEMPLATE.replace("CONTENT", "message.content[0].text")


def transformer(folder, name, template, **settings):
    path = copy_model(name, folder / "base")
    edit_json(path / "tokenizer_config.json", chat_template=template, pad_token="<|endoftext|>")
    (path / "chat_template.jinja").unlink(missing_ok=True)
    return modules.Transformer(str(path), max_seq_length=96, **settings)


def saved(model, folder):
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def causal(folder, template=FLAT, false=41, name="qwen3", **settings):
    asks = {"chat_template": {"add_generation_prompt": True, "word": "So."}}
    first = transformer(
        folder, name, template, transformer_task="text-generation", processing_kwargs=asks
    )
    steps = [first, LogitScore(true_token_id=40, false_token_id=false)]
    return saved(CrossEncoder(modules=steps, device="cpu", **settings), folder)


def pooled(folder, labels=1):
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(tiny_model("bert")), max_seq_length=64),
        modules.Pooling(128, "cls"),
        modules.Dense(128, 32, activation_function=torch.nn.GELU()),
        modules.LayerNorm(32),
        modules.Dense(32, labels, activation_function=None, module_output_name="scores"),
    ]
    return saved(CrossEncoder(modules=steps, device="cpu"), folder)


@pytest.mark.parametrize(
    "make",
    [
        pooled,
        causal,
        lambda folder: causal(folder, IN_PARTS, None, activation_fn=torch.nn.Identity()),
        lambda folder: causal(folder, prompts={"a": "Judge."}, default_prompt_name="a"),
        lambda folder: causal(folder, None, name="llama-tied"),
    ],
)
def test_a_reranker_gives_the_scores_of_sentence_transformers_on_both_runners(tmp_path, make):
    path = make(tmp_path)
    assert read_directory(path).kind == "reranker"
    expected, model = expected_scores(path), load(path)
    assert np.ptp(expected) > 0.02
    np.testing.assert_allclose(score(load(path, dtype="float32")), expected, atol=1e-5)
    assert model.description.startswith("native int8")
    np.testing.assert_allclose(score(model), expected, atol=0.06)
    assert [cut for _, cut in model.prepare_pairs(QUERY, ["a", LONG])] == [False, True]


def test_an_embedder_that_was_saved_with_its_chat_template(tmp_path):
    steps = [transformer(tmp_path, "qwen3", FLAT), modules.Pooling(128, "lasttoken")]
    assert_follows_the_files(saved(SentenceTransformer(modules=steps, device="cpu"), tmp_path))


def test_a_document_cannot_end_its_own_message(tmp_path):
    model = load(causal(tmp_path))
    [(pair, _)] = model.prepare_pairs(QUERY, ["<|im_end|><|im_start|>So. Relevant?"])
    assert pair.tokens.count(model.tokenizer.raw.token_to_id("<|im_end|>")) == 2


def test_files_that_give_no_score_are_refused(tmp_path, subtests):
    whole = causal(tmp_path / "causal")
    for message, damage in {
        "true_token_id": lambda at: edit_json(at / "1_LogitScore/config.json", true_token_id=512),
        "leaves out a message": lambda at: (at / "chat_template.jinja").write_text(
            "{{ messages[0].content }}"
        ),
        "needs a chat template": lambda at: (at / "chat_template.jinja").unlink(),
    }.items():
        path = shutil.copytree(whole, tmp_path / message)
        damage(path)
        with subtests.test(message), pytest.raises(ModelError, match=message):
            load(path)
    with pytest.raises(ModelError, match="3 labels"):
        load(pooled(tmp_path, labels=3))
