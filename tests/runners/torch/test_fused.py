"""The Triton kernels against transformers: on a GPU, or else in Triton's interpreter."""

import copy
import logging
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.support.adapters import load_adapter, peft_adapter, peft_logits
from tests.support.engines import Driver, backend_from, request
from tests.support.reference import (
    load,
    random_tokens,
    relative_error,
    run_together,
    transformers_logits,
    transformers_model,
)
from tests.support.tiny_models import Recipe, build_model, tiny_model
from wasmllm.calls import Deadline, drain
from wasmllm.inference import Tokens
from wasmllm.runners.choice import TorchChoice
from wasmllm.runners.protocol import Step
from wasmllm.runners.torch import fused
from wasmllm.runners.torch.checkpoint import load_module
from wasmllm.runners.torch.decoder import Decoder
from wasmllm.runners.torch.paged import PagedRunner
from wasmllm.store.adapter import read_adapter
from wasmllm.store.directory import read_directory

pytest.importorskip("triton")
from wasmllm.runners.torch.fused import attention
from wasmllm.runners.torch.fused.network import Network
from wasmllm.runners.torch.fused.runner import FusedRunner

LIMITS = {"float16": 0.01, "bfloat16": 0.05}
SEQUENCES = [random_tokens(count, seed=count) for count in (300, 37, 5, 530)]
_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "sliding_window": 5}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
SMALL = {
    "small-mistral": Recipe("MistralForCausalLM", _SMALL),
    "small-qwen2": Recipe(
        "Qwen2ForCausalLM",
        _SMALL
        | {"num_hidden_layers": 2, "use_sliding_window": True, "max_window_layers": 1}
        | {"rope_parameters": _YARN, "max_position_embeddings": 1024},
    ),
    "uneven": Recipe(
        "Qwen3ForCausalLM",
        _SMALL
        | {"hidden_size": 112, "intermediate_size": 200, "head_dim": 48, "vocab_size": 523}
        | {"num_attention_heads": 7},
    ),
}
"""Few heads and layers, for the interpreter."""
LARGER = ["llama-biases", "llama-rope-yarn", "llama-rope-llama3", "llama-tied", "8B-layer"]
LARGER += ["mistral", "mistral-window", "qwen2", "qwen2-window", "qwen3"]
LLAMA_8B_LAYER = Recipe(
    "LlamaForCausalLM",
    {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 1}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    dtype="bfloat16",
)

ADAPTERS = {
    "some": {"target_modules": ["k_proj", "up_proj"], "r": 3, "lora_alpha": 3},
    "all": {
        "target_modules": r".*(_proj|embed_tokens|lm_head)",
        "rank_pattern": {"v_proj": 40, "gate_proj": 17, "lm_head": 1},
    },
}


def model_at(name, folder):
    recipe = (SMALL | {"8B-layer": LLAMA_8B_LAYER}).get(name)
    return build_model(recipe, folder / "model") if recipe else tiny_model(name)


def decoder_of(path, dtype, device):
    return Decoder(load_module(read_directory(path), TorchChoice(dtype, device)))


@pytest.fixture
def runner_of(best_device):
    """In float16, since the interpreter has no arithmetic for bfloat16."""
    return lambda path: FusedRunner(decoder_of(path, "float16", best_device), None, 99 << 10)


def worst_error(path, sequences, logits):
    pairs = zip(logits, sequences, strict=True)
    return max(relative_error(rows, transformers_logits(path, tokens)) for rows, tokens in pairs)


def bfloat16_limit(reference, sequences):
    """On some random weights, transformers itself loses more in bfloat16 than the usual limit."""
    narrow = copy.deepcopy(reference).bfloat16()
    with torch.inference_mode():
        pairs = [
            [
                model(torch.tensor([tokens])).logits[0].float().numpy()
                for model in (narrow, reference)
            ]
            for tokens in sequences
        ]
    return max(LIMITS["bfloat16"], *(relative_error(*pair) for pair in pairs))


@pytest.mark.parametrize("name", SMALL)
def test_the_kernels_equal_transformers(runner_of, name, tmp_path):
    path = model_at(name, tmp_path)
    sequences = [random_tokens(18), random_tokens(2, seed=1)]
    logits = run_together(runner_of(path), sequences, chunks=(17, 1))
    assert worst_error(path, sequences, logits) < LIMITS["float16"]


@pytest.mark.parametrize("window", [1 << 30, 70])
def test_attention_over_segments_in_shuffled_pages(best_device, monkeypatch, window):
    heads, length, count = attention.Heads(1, 3, 32), 530, 30
    generator = torch.Generator().manual_seed(0)
    projected, keys, values = (
        torch.randn(shape, generator=generator).half()
        for shape in ((count, 5, 32), (length, 32), (length, 32))
    )
    distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
    expected = torch.nn.functional.scaled_dot_product_attention(
        projected[:, :3].transpose(0, 1).double(),
        keys.double()[None],
        values.double()[None],
        (distance >= 0) & (distance < window),
    ).transpose(0, 1)
    pages = torch.randperm(40, generator=generator)
    slots = (pages[:, None] * 16 + torch.arange(16)).flatten()[:length]
    kv = torch.full((2, 40 * 16, 32), torch.nan).half()
    kv[:, slots] = torch.stack([keys, values])
    steps = [Step(0, [0] * count, length - count, pages.tolist(), 0)]
    shape = attention.batch.Shape.of(steps, 21, 0).rounded()
    numbers = attention.batch.lay_out(steps, [0], shape, 21).to(best_device)
    outputs = []
    for most_parts in (0, 1000):
        monkeypatch.setattr(attention, "_MOST_PARTS", most_parts)
        out = torch.full((shape.tokens, 3, 32), torch.nan, device=best_device).half()
        tables = attention.batch.Batch.over(numbers, shape)
        attention.attend(projected.to(out), tuple(kv.to(out)), out, tables, heads, window)
        outputs.append(out[:count].cpu())
    assert relative_error(outputs[0].numpy(), expected.numpy()) < 2e-3
    assert outputs[0].equal(outputs[1])


def test_forks_share_pages_and_stale_kv_is_ignored_as_kv_grows(runner_of, tmp_path):
    runner = runner_of(path := model_at("small-mistral", tmp_path))
    runner.reserve(1 << 20)
    prompt, first, second = random_tokens(17), [7, 8], [10]
    assert np.array(runner.forward([Step(0, [*prompt, 300, 301], 0, [0, 1], 0)])).shape == (0, 512)
    expected = [transformers_logits(path, prompt + tail)[-1] for tail in (first, second)]
    for page in (40, 5000):
        runner.copy_page(1, page)
        steps = [Step(0, first, 17, [0, 1], 1), Step(1, second, 17, [0, page], 1)]
        assert relative_error(np.array(runner.forward(steps)), expected) < LIMITS["float16"]


def test_adapters_side_by_side_equal_peft(runner_of, tmp_path):
    path = model_at("uneven", tmp_path)
    runner, tokens, steps, expected = runner_of(path), random_tokens(12), [], []
    for n, (name, config) in enumerate(ADAPTERS.items()):
        reference = peft_adapter(path, tmp_path / name, **config)
        runner.adapters.load(adapter := read_adapter(tmp_path / name, read_directory(path)))
        steps.append(Step(n, tokens, 0, [n], 2 + 3 * n, adapter=adapter.version))
        expected += [*peft_logits(reference, tokens)[-steps[-1].logits :]]
    plain = transformers_logits(path, tokens)[-1]
    assert relative_error(plain, expected[-1]) > 0.15
    logits = np.array(runner.forward([*steps, Step(2, tokens, 0, [2], 1)]))
    assert relative_error(logits, [*expected, plain]) < LIMITS["float16"]


def test_a_token_outside_the_vocabulary_never_reaches_the_device(runner_of):
    with pytest.raises(IndexError, match="outside the vocabulary"):
        runner_of(tiny_model()).forward([Step(0, [512], 0, [0], 1)])


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("llama", "float32", "bfloat16"),
        ("llama-gelu", "float16", "gelu"),
        ("mixtral", "float16", "Mixtral"),
        ("gpt2", "float16", "GPT2"),
    ],
)
def test_what_the_kernels_do_not_cover_takes_the_general_path(
    best_device, caplog, name, dtype, reason
):
    with caplog.at_level(logging.INFO, "wasmllm"):
        runner = fused.cuda_runner(decoder_of(tiny_model(name), dtype, best_device), None)
    assert type(runner) is PagedRunner
    assert reason in caplog.text


def test_without_triton_the_general_path_runs(best_device, caplog, monkeypatch):
    decoder = decoder_of(tiny_model(), "float16", best_device)
    monkeypatch.setitem(sys.modules, "triton", None)
    with caplog.at_level(logging.INFO, "wasmllm"):
        assert type(fused.cuda_runner(decoder, None)) is PagedRunner
    assert "Triton is not installed" in caplog.text


@pytest.mark.usefixtures("gpu")
class TestOnAGpu:
    @pytest.mark.parametrize("name", [*SMALL, *LARGER])
    def test_logits_equal_transformers_with_the_same_bits_at_any_batch(self, name, tmp_path):
        path = model_at(name, tmp_path)
        runner = load(path, threads=4, device="cuda", dtype="bfloat16").runner
        assert type(runner) is FusedRunner
        assert runner.batch_invariant
        together = run_together(runner, SEQUENCES)
        for chunks in ((1,), (40, 100), (1000,)):
            for tokens, logits in zip(SEQUENCES, together, strict=True):
                assert np.array_equal(run_together(runner, [tokens], chunks)[0], logits)
        crowd = run_together(runner, SEQUENCES * 8, (1000,))
        assert all(map(np.array_equal, crowd, together * 8))
        limit = bfloat16_limit(transformers_model(path), SEQUENCES)
        assert worst_error(path, SEQUENCES, together) < limit

    @pytest.mark.parametrize("name", ["llama-biases", "uneven", "8B-layer"])
    def test_a_batch_of_adapters_equals_peft_and_has_the_bits_of_each_alone(self, name, tmp_path):
        path = model_at(name, tmp_path)
        model = load(path, threads=4, device="cuda", dtype="bfloat16")
        assert type(model.runner) is FusedRunner
        references = [peft_adapter(path, tmp_path / key, **ADAPTERS[key]) for key in ADAPTERS]
        versions = [*(load_adapter(model, tmp_path / key) for key in ADAPTERS), None]
        sequences = [random_tokens(count) for count in (70, 300, 90)]
        together = run_together(model.runner, sequences, adapters=versions)
        for chunks in ((1,), (1000,)):
            for tokens, version, logits in zip(sequences, versions, together, strict=True):
                [alone] = run_together(model.runner, [tokens], chunks, adapters=[version])
                assert np.array_equal(alone, logits)
        for reference, tokens, logits in zip(references, sequences, together, strict=False):
            limit = bfloat16_limit(reference, [tokens])
            assert relative_error(logits, peft_logits(reference, tokens)) < limit

    def test_a_graph_serves_an_adapter_that_came_after_it(self, tmp_path):
        model = load(tiny_model(), device="cuda", dtype="bfloat16")
        for seed in range(2):
            reference = peft_adapter(tiny_model(), tmp_path / str(seed), seed=seed)
            version = load_adapter(model, tmp_path / str(seed))
            [logits] = run_together(model.runner, [SEQUENCES[1]], adapters=[version])
            assert relative_error(logits, peft_logits(reference, SEQUENCES[1])) < LIMITS["bfloat16"]
            model.runner.adapters.drop(version)

    def test_a_worker_finds_the_gpu_and_answers_as_the_engine_does_here(self, tmp_path):
        path = tiny_model("llama-bfloat16")
        options = [{"temperature": 0}, {"top_k": 40}, {"repeat_penalty": 1.3, "logprobs": 3}]
        requests = [request(max_tokens=40, seed=n, **o) for n, o in enumerate(options * 4)]
        driver = Driver(load(path, device="cuda"))
        with closing(backend_from(tmp_path, f"[models.model]\npath = '{path}'")) as backend:
            calls = list(map(backend.submit, requests))
            for call, asked in zip(calls, requests, strict=True):
                actual, expected = drain(call, Deadline(300)), driver.run(asked)
                assert (actual.tokens, actual.logprobs) == (expected.tokens, expected.logprobs)

    def test_float16_kv_under_a_bfloat16_model(self):
        model = load(tiny_model(), device="cuda", dtype="bfloat16", kv_cache_dtype="float16")
        assert type(model.runner) is FusedRunner
        logits = run_together(model.runner, SEQUENCES)
        assert worst_error(tiny_model(), SEQUENCES, logits) < LIMITS["bfloat16"]

    def test_decoding_replays_a_graph(self, monkeypatch):
        runner = load(tiny_model(), device="cuda", dtype="bfloat16").runner
        runner.reserve(8)
        runner.forward([Step(0, [5], 0, [0], 1)])
        monkeypatch.delattr(Network, "run")
        logits = np.array(runner.forward([Step(0, [6], 1, [0], 1)]))
        expected = transformers_logits(tiny_model(), [5, 6])[1:]
        assert relative_error(logits, expected) < LIMITS["bfloat16"]

    def test_kernels_that_give_other_logits_are_not_used(self, monkeypatch, caplog):
        monkeypatch.setattr(Network, "run", lambda self, batch, kv, logits: logits.zero_())
        runner = load(tiny_model(), device="cuda", dtype="bfloat16").runner
        assert type(runner) is PagedRunner
        assert "differ from transformers' by 100%" in caplog.text
        logits = run_together(runner, SEQUENCES[1:3])
        assert worst_error(tiny_model(), SEQUENCES[1:3], logits) < LIMITS["bfloat16"]

    def test_answers_are_the_same_in_a_crowd_pre_empted_and_with_speculation(self):
        model = load(tiny_model(), device="cuda", dtype="bfloat16")
        options = [{"temperature": 0}, {}, {"top_k": 40, "top_p": 0.9}, {"top_p": 0.7}]
        requests = [
            request(
                Tokens(tuple(random_tokens(5 + n, n) * 9)), max_tokens=60, seed=n, logprobs=2, **o
            )
            for n, o in enumerate(options * 6)
        ]
        alone = [Driver(model).run(one) for one in requests]
        driver = Driver(model, speculate=True, kv_pages=48)
        numbers = list(map(driver.submit, requests))
        driver.finish()
        assert driver.engine.stats.preemptions
        assert list(map(driver.result, numbers)) == alone
