"""LoRA adapters for the tiny models: saved by PEFT, which is also the reference, or by hand."""

import json
import warnings

import numpy as np
from safetensors.numpy import save_file

from wasmllm.store.adapter import read_adapter
from wasmllm.store.directory import read_directory


def peft_adapter(base, target, auto_class="AutoModelForCausalLM", seed=0, **config):
    """Saves a random adapter, and returns the base with it as PEFT loads it from there."""
    import peft
    import torch
    import transformers

    def fresh():
        return getattr(transformers, auto_class).from_pretrained(base, dtype="float32")

    config = {"target_modules": "all-linear", "r": 8, "lora_alpha": 8} | config
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = peft.get_peft_model(fresh(), peft.LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                size = 0.4 if "lora_B" in name else 1
                parameter.data.normal_(std=size * parameter.shape[-1] ** -0.5)
        model.save_pretrained(target)
        return peft.PeftModel.from_pretrained(fresh(), target).eval()


def peft_logits(model, tokens):
    import torch

    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def write_adapter(base, target, seed=0, rank=8, layers=("_proj",), **config):
    """Without torch: a random adapter on the matrices whose names have one of `layers`."""
    random, tensors = np.random.default_rng(seed), {}
    for name, tensor in read_directory(base).tensors.items():
        if len(tensor.shape) == 2 and any(layer in name for layer in layers):
            at, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", tensor.shape
            tensors[f"{at}.lora_A.weight"] = random.normal(0, inputs**-0.5, (rank, inputs))
            tensors[f"{at}.lora_B.weight"] = random.normal(0, rank**-0.5, (outputs, rank))
    target.mkdir(parents=True, exist_ok=True)
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    save_file(tensors, target / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank} | config
    (target / "adapter_config.json").write_text(json.dumps(config))
    return target


def load_adapter(model, path):
    """Into a loaded model's runner. Returns the version that steps name it by."""
    adapter = read_adapter(path, model.directory)
    model.runner.adapters.size(adapter)
    model.runner.adapters.load(adapter)
    return adapter.version
