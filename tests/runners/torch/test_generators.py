"""Every architecture and config variant gives transformers' logits, batched and in chunks."""

import numpy as np
import pytest
import torch

from tests.support.reference import (
    load,
    random_tokens,
    relative_error,
    run_together,
    transformers_logits,
    transformers_model,
)
from tests.support.tiny_models import (
    ENCODER_DECODERS,
    LLAMA_FAMILY,
    OTHER_GENERATORS,
    Recipe,
    build_model,
    copy_model,
    edit_json,
    tiny_model,
)
from wasmllm.inference import Text
from wasmllm.runners.protocol import PAGE_SIZE, Step

SEQUENCES = [random_tokens(count, seed=count) for count in (90, 37, 5, 50)]
FLOAT32_ERROR = 1e-4
INT8_ERROR = 0.1
"""For the worst of some 200 positions: random weights round worse than trained ones."""


def worst_error(model, sequences=SEQUENCES):
    path = model.directory.path
    return max(
        relative_error(logits, transformers_logits(path, tokens))
        for tokens, logits in zip(sequences, run_together(model.runner, sequences), strict=True)
    )


def count_passes(model, steps):
    passes = []
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: passes.append(module) if hasattr(module, "lm_head") else None
    )
    with hook:
        model.runner.forward(steps)
    return len(passes)


@pytest.mark.parametrize("name", LLAMA_FAMILY | OTHER_GENERATORS)
def test_float32_equals_transformers(name):
    model = load(tiny_model(name), dtype="float32")
    assert model.description == "transformers float32 on cpu"
    assert worst_error(model) < FLOAT32_ERROR


@pytest.mark.parametrize("name", LLAMA_FAMILY)
def test_the_native_runner_covers_the_llama_family(name):
    model = load(tiny_model(name))
    assert model.description.startswith("native int8")
    assert worst_error(model) < INT8_ERROR


# Rounding can swap two of a mixture's experts, so the native runner's tests judge that one.
@pytest.mark.parametrize("name", [name for name in OTHER_GENERATORS if name != "mixtral"])
def test_what_the_native_runner_does_not_know_is_never_ignored(name):
    model = load(tiny_model(name))
    limit = INT8_ERROR if model.description.startswith("native") else FLOAT32_ERROR
    assert worst_error(model) < limit


@pytest.mark.parametrize("name", [name for name in LLAMA_FAMILY if "rope" in name])
def test_ignoring_a_rope_setting_would_be_noticed(name):
    plain, changed = (transformers_logits(tiny_model(n), SEQUENCES[0]) for n in ("llama", name))
    assert relative_error(changed, plain) > 3 * INT8_ERROR


@pytest.mark.parametrize(
    ("precision", "limit"),
    [
        ({"dtype": "bfloat16"}, 0.05),
        ({"dtype": "float16"}, 0.01),
        ({"dtype": "float32", "kv_cache_dtype": "float16"}, 0.005),
    ],
)
def test_half_precision_is_close_and_halves_the_pages(precision, limit):
    model = load(tiny_model(), **precision)
    assert FLOAT32_ERROR < worst_error(model) < limit
    layers, heads, size = 2, 2, 32
    assert model.runner.page_bytes == PAGE_SIZE * layers * 2 * heads * size * 2


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_encoder_decoders_equal_transformers(name):
    model = load(tiny_model(name))
    prompts = [model.prepare(Text("The ferry left the harbour. " * count)) for count in (3, 1, 5)]
    targets = [[*prompt.tokens, *tail] for prompt, tail in zip(prompts, SEQUENCES, strict=False)]
    sources = [prompt.attachment for prompt in prompts]
    reference = transformers_model(tiny_model(name), "AutoModelForSeq2SeqLM")
    actual = run_together(model.runner, targets, attachments=sources)
    for prompt, target, logits in zip(prompts, targets, actual, strict=True):
        assert prompt.tokens == (reference.config.decoder_start_token_id,)
        assert prompt.length == len(prompt.attachment.tokens)
        with torch.inference_mode():
            expected = reference(
                torch.tensor([prompt.attachment.tokens]), decoder_input_ids=torch.tensor([target])
            )
        assert relative_error(logits, expected.logits[0].numpy()) < FLOAT32_ERROR
    assert len({source.digest for source in sources}) == 3


@pytest.mark.parametrize("name", ["llama", "gpt2", "mpt", "mixtral", "mamba", "lfm2"])
def test_sequences_of_different_lengths_decode_in_one_pass(name):
    model = load(tiny_model(name), dtype="float32")
    model.runner.reserve(8)
    model.runner.forward([Step(n, random_tokens(n + 2), 0, [n], 0) for n in range(8)])
    assert count_passes(model, [Step(n, [9], n + 2, [n], 1) for n in range(8)]) == 1


@pytest.mark.parametrize("name", ["mamba", "lfm2"])
def test_recurrent_models_decode_together_as_alone(name):
    model = load(tiny_model(name))
    assert not model.runner.pages_hold_all_state
    sequences = [tokens[:30] for tokens in SEQUENCES]
    actual = run_together(model.runner, sequences, chunks=(6, 1, 1, 1, 1, 1, 1, 1))
    for tokens, logits in zip(sequences, actual, strict=True):
        assert relative_error(logits, transformers_logits(tiny_model(name), tokens)) < FLOAT32_ERROR


def test_forks_share_pages_and_stale_kv_is_ignored():
    runner = load(tiny_model(), dtype="float32").runner
    runner.reserve(64)
    prompt, first, second = random_tokens(20), [7, 8, 9], [10, 11]
    assert runner.forward([Step(0, [*prompt, 300, 301], 0, [0, 1], 0)]).shape == (0, 512)
    runner.copy_page(1, 40)
    logits = runner.forward([Step(0, first, 20, [0, 1], 1), Step(1, second, 20, [0, 40], 2)])
    expected = [
        transformers_logits(tiny_model(), prompt + first)[-1:],
        transformers_logits(tiny_model(), prompt + second)[-2:],
    ]
    assert relative_error(logits, np.concatenate(expected)) < FLOAT32_ERROR


SHAPE = LLAMA_FAMILY["llama-head-dim"].config
UNUSUAL = {
    "Gemma3ForCausalLM": {**SHAPE, "sliding_window": 16},
    "BloomForCausalLM": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "OpenAIGPTLMHeadModel": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "RwkvForCausalLM": {"hidden_size": 64, "num_hidden_layers": 2},
    "Mamba2ForCausalLM": {"hidden_size": 64, "num_hidden_layers": 2, "chunk_size": 16}
    | {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16},
    "Llama4ForCausalLM": {**SHAPE, "num_local_experts": 2, "intermediate_size_mlp": 64}
    | {"attention_chunk_size": 16, "no_rope_layers": [1, 0], "floor_scale": 8},
}


@pytest.mark.parametrize("architecture", UNUSUAL)
def test_architectures_with_unusual_caches_or_none(tmp_path, architecture):
    path = build_model(Recipe(architecture, UNUSUAL[architecture]), tmp_path / "model")
    assert worst_error(load(path, dtype="float32"), SEQUENCES[1:]) < FLOAT32_ERROR


def test_longrope_is_held_to_the_length_at_which_its_kv_stays_valid(tmp_path):
    path = copy_model("llama", tmp_path / "model")
    factors = {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16, "rope_theta": 500.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 90, **factors}
    edit_json(path / "config.json", rope_parameters=rope)
    model = load(path, dtype="float32")
    assert model.context_length == 90
    assert worst_error(model) < FLOAT32_ERROR
