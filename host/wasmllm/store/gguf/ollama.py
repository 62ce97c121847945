"""Ollama's own converter leaves some things to its engine. This says them as llama.cpp would."""

import base64
import contextlib
import re

import numpy as np

from wasmllm.store.gguf.architectures import Tensors
from wasmllm.store.gguf.header import Metadata

_GEMMA_TEMPLATE = (
    "{{ bos_token }}"
    "{% set led = messages[0].role == 'system' and messages | length > 1 %}"
    "{% for message in messages[led | int :] %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{% if led and loop.first %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ message.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_EMBEDDING_GEMMA_NAMES = {
    "dense.0.weight": "dense_2.weight",
    "dense.1.weight": "dense_3.weight",
    "norm.weight": "output_norm.weight",
}
_STRETCHED_GEMMA_CONTEXT = 131072
_LLAMA_3_TOKENS, _LLAMA_3_END = 128256, 128009


def standardize(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """Any other converter's file comes back as it was."""
    match metadata.text("general.architecture"):
        case "gemma3":
            return _gemma3(metadata, tensors)
        case "llama" if _is_llama_3_without_its_splitting(metadata, tensors):
            return metadata.changed({"tokenizer.ggml.pre": "llama-bpe"}), tensors
        case "bert":
            return _with_charsmap_in_bytes(metadata), tensors
    return metadata, tensors


def _gemma3(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    language = {name: tensor for name, tensor in tensors.items() if not re.match(r"(v|mm)\.", name)}
    epsilon, local = "{arch}.attention.layer_norm_rms_epsilon", "{arch}.rope.local.freq_base"
    embeds = "dense.0.weight" in tensors
    if epsilon in metadata and local not in metadata and language == tensors and not embeds:
        return metadata, tensors
    assumed: dict[str, object] = {
        epsilon: 1e-6,
        "{arch}.rope.freq_base": metadata.number("{arch}.rope.global.freq_base", 1e6),
        "{arch}.rope.freq_base_swa": metadata.number(local, 1e4),
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": _GEMMA_TEMPLATE,
    }
    if metadata.size("{arch}.context_length") >= _STRETCHED_GEMMA_CONTEXT:
        assumed["{arch}.rope.scaling.factor"] = 8.0
    metadata = metadata.changed({key: v for key, v in assumed.items() if key not in metadata})
    if not embeds:
        return metadata, language
    metadata = metadata.as_architecture("gemma-embedding")
    renamed = {_EMBEDDING_GEMMA_NAMES.get(name, name): t for name, t in language.items()}
    return metadata.changed({"{arch}.attention.causal": False}), renamed


def _is_llama_3_without_its_splitting(metadata: Metadata, tensors: Tensors) -> bool:
    table = tensors.get("token_embd.weight")
    return (
        table is not None
        and table.shape[0] == _LLAMA_3_TOKENS
        and metadata.text("tokenizer.ggml.pre", "default") == "default"
        and metadata.strings("tokenizer.ggml.tokens")[_LLAMA_3_END:][:1] == ["<|eot_id|>"]
    )


def _with_charsmap_in_bytes(metadata: Metadata) -> Metadata:
    """It may be in base64, with a text for each character."""
    key = "tokenizer.ggml.precompiled_charsmap"
    if key in metadata and not metadata.is_list(key):
        with contextlib.suppress(ValueError):  # The vocabulary then refuses it.
            table = base64.b64decode("".join(metadata.strings(key)), validate=True)
            return metadata.changed({key: np.frombuffer(table, np.uint8)})
    return metadata
