"""Both runners with adapters, against PEFT."""

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from tests.support.adapters import load_adapter, peft_adapter, peft_logits, write_adapter
from tests.support.gguf_files import converted, original
from tests.support.reference import (
    load,
    random_tokens,
    relative_error,
    run_together,
    transformers_logits,
    transformers_model,
)
from tests.support.tiny_architectures import DENSE, EMBEDDERS, MIXTURES
from tests.support.tiny_models import RECIPES, Recipe, build_model, built_once, tiny_model
from wasmllm.errors import ModelError
from wasmllm.kernels.library import CHOICE_VARIABLE, instruction_sets
from wasmllm.runners.protocol import EncoderInput, SourceText

NATIVE, TORCH = {"quantize": "int8"}, {"dtype": "float32"}
both_runners = pytest.mark.parametrize("precision", [NATIVE, TORCH], ids=["native", "torch"])
TOKENS = random_tokens(45)

CONFIGS = {
    "queries-and-values": {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 6},
    "half-a-gate": {"target_modules": ["up_proj"], "r": 1, "lora_alpha": 1},
    "high-rank": {"r": 70, "lora_alpha": 70},
    "rank-stabilised": {"use_rslora": True, "r": 16, "lora_alpha": 4},
    "patterns": {
        "lora_alpha": 3,
        "rank_pattern": {"k_proj": 3, r"^model\.layers\.1\.mlp\..*": 21, "proj": 2},
        "alpha_pattern": {"layers.0.self_attn.v_proj": 5, "(v|down)_proj": 2.5},
    },
    "one-layer": {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
    "by-expression": {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]},
    "tables": {"target_modules": ["embed_tokens", "lm_head"], "lora_alpha": 16},
    "training-only": {"lora_dropout": 0.5, "init_lora_weights": "gaussian", "bias": "all"},
}


def assert_close(actual, expected, precision):
    """int8 alone leaves these random models up to 5% from float32, adapted or merged."""
    whole, worst = (0.07, 0.15) if precision is NATIVE else (1e-4, 1e-4)
    assert relative_error(actual.ravel(), expected.ravel()) < whole
    assert relative_error(actual, expected) < worst


def check_generator(base, folder, precision, **config):
    """Beside a sequence without the adapter, which it must leave alone."""
    expected = peft_logits(peft_adapter(base, folder, **config), TOKENS)
    plain, model = transformers_logits(base, TOKENS), load(base, **precision)
    adapters = [None, load_adapter(model, folder)]
    without, adapted = run_together(model.runner, [TOKENS, TOKENS], adapters=adapters)
    assert relative_error(plain.ravel(), expected.ravel()) > 0.15
    assert_close(adapted, expected, precision)
    assert_close(without, plain, precision)


@both_runners
@pytest.mark.parametrize("name", ["llama", "phi4-mini", "granitemoe"])
def test_a_base_in_a_gguf_file(tmp_path, precision, name):
    """Its rows are in llama.cpp's order, and the native runner keeps its quantised values."""
    kind = "Q8_0" if precision is NATIVE else "F32"
    model = load(converted(name).write(tmp_path / "base.gguf", lambda _: kind), **precision)
    expected = peft_logits(peft_adapter(original(name), tmp_path / "adapter"), TOKENS)
    adapters = [None, load_adapter(model, tmp_path / "adapter")]
    without, adapted = run_together(model.runner, [TOKENS, TOKENS], adapters=adapters)
    assert relative_error(without.ravel(), expected.ravel()) > 0.15
    assert_close(adapted, expected, precision)


@both_runners
@pytest.mark.parametrize("config", CONFIGS)
def test_what_a_config_asks_for_gives_pefts_logits(tmp_path, precision, config):
    check_generator(tiny_model("llama"), tmp_path, precision, **CONFIGS[config])


@both_runners
@pytest.mark.parametrize("name", ["llama-biases", "llama-bfloat16", "qwen2", "qwen3"])
def test_architectures_of_both_runners(tmp_path, precision, name):
    check_generator(tiny_model(name), tmp_path, precision)


@both_runners
@pytest.mark.parametrize(
    "name", ["smollm3", "granite-tied-biases", "phi4-mini", "gemma3", "gemma3-with-vision"]
)
def test_fused_matrices_and_scaled_embeddings(tmp_path, precision, name):
    targets = r".*(_proj|embed_tokens)"
    check_generator(built_once(DENSE[name]), tmp_path, precision, target_modules=targets)


STACKED = ["experts.gate_up_proj", "experts.down_proj"]


def check_mixture(base, folder, precision, reference):
    """A near tie between two experts may fall the other way in int8, and spoil that row."""
    expected, plain = peft_logits(reference, TOKENS), transformers_logits(base, TOKENS)
    model = load(base, **precision)
    adapters = [None, version := load_adapter(model, folder), version]
    without, *adapted = run_together(model.runner, [TOKENS] * 3, adapters=adapters)

    def typical_error(actual, expected):
        return np.median(list(map(relative_error, actual, expected)))

    assert typical_error(plain, expected) > 0.15
    for actual, wanted in [(without, plain), *((each, expected) for each in adapted)]:
        assert typical_error(actual, wanted) < (0.075 if precision is NATIVE else 1e-4)
    if precision is NATIVE:
        [alone] = run_together(model.runner, [TOKENS], [45], adapters=[version])
        assert alone.tobytes() == adapted[0].tobytes() == adapted[1].tobytes()


@both_runners
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mixtral", {}),
        ("qwen3-moe-some-dense", {}),
        ("qwen3-moe", {"target_parameters": ["gate.weight"], "lora_alpha": 30}),
        ("qwen3-moe", {"target_parameters": STACKED, "rank_pattern": {"down_proj": 3}}),
        ("granitemoe", {"target_parameters": STACKED[:1], "lora_alpha": 60}),
        ("granitemoe", {"target_parameters": [STACKED[1], "router.weight"], "lora_alpha": 60}),
    ],
)
def test_experts_and_routers(tmp_path, precision, name, config):
    base, only = built_once(MIXTURES[name]), {"target_modules": []} if config else {}
    check_mixture(base, tmp_path, precision, peft_adapter(base, tmp_path, **only, **config))


@both_runners
def test_experts_that_transformers_4_kept_in_modules_of_their_own(tmp_path, precision):
    base, targets = tiny_model("mixtral"), ["w1", "w2", "w3", "gate"]
    write_adapter(base, tmp_path, layers=["_moe."], lora_alpha=4, target_modules=targets)
    reference = peft.PeftModel.from_pretrained(transformers_model.__wrapped__(base), tmp_path)
    check_mixture(base, tmp_path, precision, reference)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "wte"]),
        ("mpt", "all-linear"),
        ("mamba", ["in_proj", "x_proj"]),
        ("lfm2", "all-linear"),
    ],
)
def test_architectures_of_torch_alone(tmp_path, name, targets):
    check_generator(tiny_model(name), tmp_path, TORCH, target_modules=targets)


@both_runners
@pytest.mark.parametrize("tied", [False, True])
def test_a_head_that_shares_the_embeddings_weights(tmp_path, precision, tied):
    targets = ["embed_tokens"] if tied else ["lm_head"]
    config = {"target_modules": targets, "ensure_weight_tying": tied, "lora_alpha": 16}
    check_generator(tiny_model("llama-tied"), tmp_path, precision, **config)


@pytest.mark.parametrize("name", instruction_sets())
def test_sizes_that_fill_no_panel_on_each_instruction_set(tmp_path, monkeypatch, name):
    monkeypatch.setenv(CHOICE_VARIABLE, name)
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    shape = {"hidden_size": 90, "intermediate_size": 77, "num_hidden_layers": 2, "vocab_size": 523}
    shape |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 22}
    base = build_model(Recipe("LlamaForCausalLM", shape), tmp_path / "base")
    config = {"target_modules": r".*(_proj|embed_tokens|lm_head)", "rank_pattern": {"k_proj": 19}}
    check_generator(base, tmp_path / "adapter", NATIVE, **config)


def test_an_encoder_decoder(tmp_path):
    base, source = tiny_model("t5"), random_tokens(9, seed=1)
    reference = peft_adapter(base, tmp_path, "AutoModelForSeq2SeqLM")
    model = load(base, **TORCH)
    sources = [SourceText(tuple(source)) for _ in range(2)]
    adapters = [None, load_adapter(model, tmp_path)]
    actual = run_together(model.runner, [TOKENS] * 2, attachments=sources, adapters=adapters)
    arguments = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([TOKENS])}
    with torch.inference_mode():
        assert relative_error(actual[1], reference(**arguments).logits[0].numpy()) < 1e-3
        with reference.disable_adapter():
            assert relative_error(actual[0], reference(**arguments).logits[0].numpy()) < 1e-3


@both_runners
@pytest.mark.parametrize(
    "name", ["bert-masked-lm", "roberta", "mpnet", "distilbert", "modernbert", "qwen3-encoder"]
)
def test_encoders(tmp_path, precision, name):
    base = built_once((RECIPES | EMBEDDERS)[name])
    reference = peft_adapter(base, tmp_path, "AutoModel", lora_alpha=12)
    model = load(base, **precision)
    texts = [EncoderInput(TOKENS, [0] * 45, each) for each in (None, load_adapter(model, tmp_path))]
    without, adapted = model.runner.forward(texts)
    with torch.inference_mode():
        expected = reference(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
        with reference.disable_adapter():
            plain = reference(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    assert relative_error(plain.ravel(), expected.ravel()) > 0.15
    assert_close(adapted, expected, precision)
    assert_close(without, plain, precision)


@pytest.fixture(scope="module")
def natives(tmp_path_factory):
    """For each precision and count of threads: a runner, and the versions of its adapters."""
    base, folder = tiny_model("llama"), tmp_path_factory.mktemp("adapters")
    paths = [
        write_adapter(base, folder / "all", 1, rank=16, layers=["_proj", "lm_head"]),
        write_adapter(base, folder / "few", 2, rank=3, layers=["0.self_attn.v_proj", "gate"]),
        write_adapter(base, folder / "wide", 3, rank=40),
    ]
    models = {(q, n): load(base, n, quantize=q) for q in ("int8", "int4") for n in (1, 3)}
    return {
        key: (model.runner, [None, *(load_adapter(model, path) for path in paths)])
        for key, model in models.items()
    }


@settings(max_examples=20)
@given(
    st.sampled_from(["int8", "int4"]),
    st.lists(st.tuples(st.integers(1, 90), st.integers(0, 3)), min_size=1, max_size=9),
    st.lists(st.sampled_from([1, 1, 2, 5, 37, 90]), min_size=1, max_size=4),
)
def test_a_batch_of_different_adapters_has_the_bits_of_each_alone(natives, bits, work, chunks):
    (alone, versions), (together, _) = natives[bits, 1], natives[bits, 3]
    sequences = [random_tokens(length, seed) for seed, (length, _) in enumerate(work)]
    adapters = [versions[index] for _, index in work]
    actual = run_together(together, sequences, chunks, adapters=adapters)
    for tokens, adapter, logits in zip(sequences, adapters, actual, strict=True):
        [expected] = run_together(alone, [tokens], [90], adapters=[adapter])
        assert logits.tobytes() == expected.tobytes()


@both_runners
@pytest.mark.parametrize("factor", [0, 1e-30, 1e4])
def test_weights_of_any_size(tmp_path, precision, factor):
    """An untrained adapter is all zeros, and the scale may make up for very small weights."""
    base = tiny_model("llama")
    model, usual = load(base, **precision), write_adapter(base, tmp_path / "usual")
    scaled = write_adapter(base, tmp_path / "scaled", lora_alpha=8 / (factor or 1))
    tensors = load_file(file := scaled / "adapter_model.safetensors")
    save_file({k: v * factor if "lora_A" in k else v for k, v in tensors.items()}, file)
    adapters = [load_adapter(model, scaled), load_adapter(model, usual) if factor else None]
    actual, expected = run_together(model.runner, [TOKENS] * 2, adapters=adapters)
    assert_close(actual, expected, precision)


@both_runners
def test_weights_that_are_not_finite_are_refused(tmp_path, precision):
    write_adapter(tiny_model("llama"), tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    tensors[max(tensors)][3, 1] = np.nan
    save_file(tensors, file)
    with pytest.raises(ModelError, match="not finite"):
        load_adapter(load(tiny_model("llama"), **precision), tmp_path)
