"""The common decoders on an NVIDIA GPU, in Triton kernels. This module imports without Triton."""

import importlib.util
import logging
from typing import Any

import torch

from wasmllm.runners.torch.decoder import Decoder
from wasmllm.runners.torch.paged import PagedRunner
from wasmllm.store.files import one_line

log = logging.getLogger(__name__)

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
"""The others change their frequencies with the length of the sequence."""
_LARGEST_HEAD = 128
_LARGEST_GROUP = 64


def cuda_runner(decoder: Decoder, kv_dtype: torch.dtype | None) -> PagedRunner:
    """The fused runner if it covers the model and works here, and else the general one."""
    if reason := uncovered(decoder.module) or _unavailable(decoder.device):
        log.info("the model runs without the fused GPU kernels, more slowly: %s", reason)
        return PagedRunner(decoder, kv_dtype)
    try:
        from wasmllm.runners.torch.fused.runner import FusedRunner

        torch.cuda.set_device(decoder.device)  # Triton launches on the current one.
        limits: Any = torch.cuda.get_device_properties(decoder.device)
        runner = FusedRunner(decoder, kv_dtype, limits.shared_memory_per_block_optin)
        runner.try_out()
    except Exception as error:  # Triton needs a C compiler, and has its own exceptions.
        log.warning("the fused GPU kernels failed (%s), so the model is slower", one_line(error))
        log.debug("they failed here", exc_info=True)
        return PagedRunner(decoder, kv_dtype)
    if not runner.batch_invariant:
        log.warning("on this GPU, the last bits of the model's logits depend on the batch")
    torch.cuda.empty_cache()
    runner.free_memory = torch.cuda.mem_get_info(decoder.device)[0]
    return runner


def uncovered(module: Any) -> str | None:
    """What the kernels cannot do for this model, if anything."""
    config = module.config
    if (architecture := type(module).__name__) not in _ARCHITECTURES:
        return f"they do not cover {architecture}"
    if module.dtype not in (torch.bfloat16, torch.float16):
        return 'they need `dtype = "bfloat16"` or `"float16"`'
    if config.hidden_act != "silu":
        return f"they do not cover the activation {config.hidden_act}"
    if (rotation := module.model.rotary_emb.rope_type) not in _FIXED_ROTATIONS:
        return f"they do not cover the {rotation} kind of RoPE"
    if (size := module.model.layers[0].self_attn.head_dim) % 16 or size > _LARGEST_HEAD:
        return f"they do not cover heads of size {size}"
    if config.num_attention_heads > _LARGEST_GROUP * config.num_key_value_heads:
        return f"more than {_LARGEST_GROUP} heads share their keys"
    return None


def _unavailable(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "they need an NVIDIA GPU of compute capability 8.0 or later"
    return None
