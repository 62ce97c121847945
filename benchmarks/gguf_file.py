"""Our model directories as llama.cpp's files."""

import json
from pathlib import Path

import gguf
import numpy as np

from wasmllm.store.directory import ModelDirectory


def write_gguf(directory: ModelDirectory, file: Path) -> None:
    """A SmolLM2 model in bfloat16."""
    config = directory.config
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    _add_tokenizer(writer, directory)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in directory.tensors.items():
        values, target = tensor.read(), names.get_name(name, try_suffixes=(".weight",))
        if values.ndim == 1:
            writer.add_tensor(target, values)
            continue
        if count := {"q_proj": heads, "k_proj": key_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring values, where transformers rotates the two halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2)
        bits = (values.reshape(tensor.shape).view(np.uint32) >> 16).astype(np.uint16)
        writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, directory: ModelDirectory) -> None:
    tokenizer = json.loads((directory.path / "tokenizer.json").read_bytes())
    settings = json.loads((directory.path / "tokenizer_config.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(directory.config["bos_token_id"])
    writer.add_eos_token_id(directory.config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])
