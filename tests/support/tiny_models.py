"""Tiny random models, saved as real directories and kept between runs.

`tiny_model(name)` is shared, so leave it as it is; `copy_model` gives a copy to change.
"""

import functools
import hashlib
import json
import shutil
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import platformdirs
from filelock import FileLock

from tests.support import tiny_tokenizers
from tests.support.tiny_tokenizers import VOCABULARY_SIZE, save_tokenizer

CONTEXT_LENGTH = 512


@dataclass(frozen=True)
class Recipe:
    architecture: str
    config: dict
    tokenizer: str = "byte-level"
    rewrite: dict = field(default_factory=dict)
    """Laid over the saved config.json; None removes a key."""
    dtype: str = "float32"
    shard_size: str = "1GB"


_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT_LENGTH,
}
_DECODER = {**_SHAPE, "num_key_value_heads": 2, "tie_word_embeddings": False}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_VERSION_4 = {"rope_parameters": None, "dtype": None, "torch_dtype": "float32", "head_dim": None}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}


def _llama(config=None, **recipe):
    return Recipe("LlamaForCausalLM", {**_DECODER, **(config or {})}, **recipe)


def _rope(**parameters):
    return _llama({"rope_parameters": {"rope_theta": 500.0, **parameters}})


def _rope_4(scaling):
    return _llama(rewrite={**_VERSION_4, "rope_theta": 500.0, "rope_scaling": scaling})


LLAMA_FAMILY = {
    "llama": _llama(),
    "llama-sentencepiece": _llama(tokenizer="sentencepiece"),
    "llama-sentencepiece-legacy": _llama(tokenizer="sentencepiece-legacy"),
    "llama-sharded": _llama(shard_size="300KB"),
    "llama-bfloat16": _llama(dtype="bfloat16"),
    "llama-float16": _llama(dtype="float16"),
    "llama-tied": _llama({"tie_word_embeddings": True}),
    "llama-biases": _llama({"attention_bias": True, "mlp_bias": True}),
    "llama-head-dim": _llama({"head_dim": 64}),
    "llama-wide-vocabulary": _llama({"vocab_size": VOCABULARY_SIZE + 11}),
    "llama-rope-theta": _rope(rope_type="default"),
    "llama-rope-linear": _rope(rope_type="linear", factor=4.0),
    "llama-rope-llama3": _rope(**_LLAMA3),
    "llama-v4-rope-theta": _llama(rewrite={**_VERSION_4, "rope_theta": 500.0}),
    "llama-v4-rope-linear": _rope_4({"type": "linear", "factor": 4.0}),
    "llama-v4-rope-llama3": _rope_4(_LLAMA3),
    "llama-v4-defaults": _llama(
        {"num_key_value_heads": 4},
        rewrite={**_VERSION_4, "num_key_value_heads": None, "tie_word_embeddings": None},
    ),
    "mistral": Recipe("MistralForCausalLM", {**_DECODER, "sliding_window": None}, "sentencepiece"),
    "qwen2": Recipe("Qwen2ForCausalLM", _DECODER),
    "qwen3": Recipe("Qwen3ForCausalLM", {**_DECODER, "head_dim": 64}),
}
"""Generators that the native runner must cover."""

OTHER_GENERATORS = {
    "llama-rope-yarn": _rope(rope_type="yarn", factor=8.0, original_max_position_embeddings=64),
    "llama-gelu": _llama({"hidden_act": "gelu"}),
    "mistral-window": Recipe("MistralForCausalLM", {**_DECODER, "sliding_window": 24}),
    "qwen2-window": Recipe(
        "Qwen2ForCausalLM",
        {**_DECODER, "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "gpt2": Recipe(
        "GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT_LENGTH}
    ),
    "mpt": Recipe(
        "MptForCausalLM",
        {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": CONTEXT_LENGTH},
    ),
    "mixtral": Recipe("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}, "sentencepiece"),
    "mamba": Recipe("MambaForCausalLM", {"hidden_size": 64, "num_hidden_layers": 2}),
    "lfm2": Recipe("Lfm2ForCausalLM", {**_DECODER, "layer_types": ["conv", "full_attention"]}),
}

ENCODER_DECODERS = {
    "t5": Recipe("T5ForConditionalGeneration", {**_T5, "decoder_start_token_id": 1}, "unigram"),
    "bart": Recipe(
        "BartForConditionalGeneration",
        {"d_model": 64, "max_position_embeddings": CONTEXT_LENGTH, "decoder_start_token_id": 2}
        | {f"{side}_layers": 2 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
        "unigram-wrapped",
    ),
}

ENCODERS = {
    "bert": Recipe("BertModel", _SHAPE, "wordpiece"),
    "bert-masked-lm": Recipe("BertForMaskedLM", _SHAPE, "wordpiece"),
    "mpnet": Recipe("MPNetModel", _SHAPE, "unigram-wrapped"),
    "xlm-roberta": Recipe("XLMRobertaModel", {**_SHAPE, "type_vocab_size": 1}, "unigram-wrapped"),
    "t5-encoder": Recipe("T5EncoderModel", _T5, "unigram"),
    "qwen3-encoder": Recipe("Qwen3Model", {**_DECODER, "head_dim": 32}),
}
"""Each has sentence-transformers' files: mean pooling, length 1, at most 128 tokens."""

RERANKERS = {
    "bert-reranker": Recipe(
        "BertForSequenceClassification", {**_SHAPE, "num_labels": 1}, "wordpiece"
    ),
    "xlm-roberta-reranker": Recipe(
        "XLMRobertaForSequenceClassification",
        {**_SHAPE, "num_labels": 1, "type_vocab_size": 1},
        "unigram-wrapped",
    ),
}

RECIPES = LLAMA_FAMILY | OTHER_GENERATORS | ENCODER_DECODERS | ENCODERS | RERANKERS


@functools.cache
def tiny_model(name="llama"):
    """The directory of one of `RECIPES`. Only the first call on a machine imports torch."""
    return _built(name, RECIPES[name])


def built_once(recipe):
    """The directory of any other recipe."""
    return _built(hashlib.sha256(repr(recipe).encode()).hexdigest()[:16], recipe)


def _built(name, recipe):
    sources = b"".join(Path(file).read_bytes() for file in (__file__, tiny_tokenizers.__file__))
    version = hashlib.sha256(sources + metadata.version("transformers").encode()).hexdigest()[:16]
    root = platformdirs.user_cache_path("wasmllm-tests") / "tiny-models" / version
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f".{name}.lock"):
        if not (root / name).exists():
            unfinished = root / f".{name}"
            shutil.rmtree(unfinished, ignore_errors=True)
            build_model(recipe, unfinished)
            if name in ENCODERS:
                write_sentence_files(unfinished)
            unfinished.rename(root / name)
    return root / name


def copy_model(name, target):
    return Path(shutil.copytree(tiny_model(name), target))


def edit_json(file, **changes):
    """Sets keys of a JSON file, which need not exist; None removes a key."""
    data = (json.loads(file.read_text()) if file.exists() else {}) | changes
    kept = {key: value for key, value in data.items() if key not in changes or value is not None}
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(kept, indent=2))


def build_model(recipe, directory):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    directory.mkdir(parents=True)
    ids = save_tokenizer(recipe.tokenizer, directory)
    architecture = getattr(transformers, recipe.architecture)
    config = architecture.config_class(**{"vocab_size": VOCABULARY_SIZE, **ids, **recipe.config})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = architecture(config)
        # As initialised, biases are 0, norms 1 and attention flat: a mistake there would not show.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    model.to(getattr(torch, recipe.dtype))
    model.save_pretrained(directory, max_shard_size=recipe.shard_size)
    edit_json(directory / "config.json", **recipe.rewrite)
    return directory


def write_sentence_files(directory, modules=("Pooling", "Normalize"), **pooling):
    """The files of sentence-transformers 2, which most published models still have."""
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{module}" if index else "",
            "type": f"sentence_transformers.models.{module}",
        }
        for index, module in enumerate(("Transformer", *modules))
    ]
    (directory / "modules.json").write_text(json.dumps(listed, indent=2))
    config = json.loads((directory / "config.json").read_text())
    edit_json(
        directory / "1_Pooling" / "config.json",
        word_embedding_dimension=config.get("hidden_size") or config["d_model"],
        **{"pooling_mode_mean_tokens": True, **pooling},
    )
    edit_json(directory / "sentence_bert_config.json", max_seq_length=128, do_lower_case=False)
