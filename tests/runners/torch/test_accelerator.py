"""The transformers runner on a GPU, against the same runner on the CPU. Downloads nothing."""

import numpy as np
import pytest
import torch

from tests.models.tiny_vision import build_vision_model, noise, saved
from tests.support.adapters import load_adapter, write_adapter
from tests.support.reference import load, random_tokens, relative_error, run_together
from tests.support.tiny_models import ENCODERS, RERANKERS, tiny_model
from tests.support.tiny_tokenizers import CORPUS
from wasmllm.inference import Chat, Image, Message, Text
from wasmllm.runners.choice import a_worker_would_see_gpu
from wasmllm.runners.protocol import Step

pytestmark = pytest.mark.usefixtures("gpu")

SEQUENCES = [random_tokens(count, seed=count) for count in (90, 37, 5, 50)]


def error_against_the_cpu(path, run, **precision):
    actual = run(load(path, **{"device": "cuda", **precision}))
    expected = run(load(path, dtype="float32"))
    return relative_error(np.concatenate(actual), np.concatenate(expected))


def generate(model):
    return run_together(model.runner, SEQUENCES)


@pytest.mark.parametrize(
    "name", ["llama", "mistral-window", "qwen3", "gpt2", "mpt", "mixtral", "mamba", "lfm2"]
)
def test_generators_in_float32(name):
    assert error_against_the_cpu(tiny_model(name), generate, dtype="float32") < 2e-3


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_an_adapter_beside_none_in_float32(name, tmp_path):
    write_adapter(tiny_model(name), tmp_path, layers=["_proj", "_moe."])

    def run(model):
        adapters = [load_adapter(model, tmp_path), None] * 2
        return run_together(model.runner, SEQUENCES, adapters=adapters)

    assert error_against_the_cpu(tiny_model(name), run, dtype="float32") < 2e-3


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_auto_finds_the_gpu_and_keeps_the_checkpoints_dtype(dtype, limit):
    path = tiny_model(f"llama-{dtype}")
    model = load(path, device="auto")
    assert model.description == f"transformers {dtype} on cuda"
    assert 0 < model.runner.free_memory <= torch.cuda.mem_get_info()[1]
    assert error_against_the_cpu(path, generate, device="auto") < limit


@pytest.mark.parametrize(("visible", "seen"), [(None, True), ("99", False)])
def test_the_host_learns_whether_a_worker_would_see_the_gpu(monkeypatch, visible, seen):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert a_worker_would_see_gpu.__wrapped__() is seen


def test_kv_is_taken_as_it_is_written_and_pages_can_be_copied():
    runner = load(tiny_model(), device="cuda").runner
    runner.reserve(1 << 20)
    before = torch.cuda.memory_allocated()
    runner.forward([Step(0, random_tokens(20), 0, [0, 1], 0)])
    runner.copy_page(1, 2)
    first, second = np.array(runner.forward([Step(n, [7], 20, [0, 1 + n], 1) for n in range(2)]))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert torch.cuda.memory_allocated() - before < 1000 * runner.page_bytes


@pytest.mark.parametrize("name", ["t5", "vision"])
def test_prompts_with_attachments(name, tmp_path):
    path = build_vision_model(tmp_path / "model") if name == "vision" else tiny_model(name)
    chats = [Chat((Message("user", (Image(saved(noise(n, 50))), "What?")),)) for n in (20, 90)]

    def run(model):
        prompts = list(map(model.prepare, chats if name == "vision" else map(Text, CORPUS[1:3])))
        sequences = [[*prompt.tokens, *random_tokens(30)] for prompt in prompts]
        return run_together(model.runner, sequences, attachments=[p.attachment for p in prompts])

    assert error_against_the_cpu(path, run, dtype="float32") < 5e-3


@pytest.mark.parametrize("name", ENCODERS | RERANKERS)
def test_encoders_stay_in_float32(name):
    def run(model):
        texts = CORPUS[1:]
        prepared = model.prepare_pairs("Why?", texts) if model.reranks else model.prepare(texts)
        return [model.forward([input for input, _ in prepared])]

    assert load(tiny_model(name), device="auto").description == "transformers float32 on cuda"
    assert error_against_the_cpu(tiny_model(name), run) < 2e-3
