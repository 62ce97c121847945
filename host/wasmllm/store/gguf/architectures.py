"""llama.cpp's architectures in transformers' words: this undoes what its converter did."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wasmllm.errors import ModelError
from wasmllm.store.files import REFETCH
from wasmllm.store.gguf.header import Metadata, shown
from wasmllm.store.gguf.tensors import GgufTensor

MAX_LAYERS = 1024

Config = dict[str, Any]
Tensors = dict[str, GgufTensor]

POOLING = {0: None, 1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}


@dataclass(frozen=True)
class Layout:
    """Names are llama.cpp's, then transformers'. `{}` stands for the number of an expert."""

    family: str
    """What transformers' class names begin with."""
    config: Config
    outer: Mapping[str, str]
    layer: Mapping[str, str]
    layer_prefix: str = "model.layers"
    root: str = "model."
    """What the names begin with only where the model has a head."""
    pairs_rows: bool = False
    added_to_norms: float = 0
    encodes: bool = False
    score: tuple[str, ...] = ()
    """The layers that a reranker needs."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The config's own names for the sizes that every model has."""


_DECODER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
}
_HEAD_NORMS = {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}


def row_count(tensor: GgufTensor) -> int:
    """llama.cpp's tools drop a leading dimension of 1."""
    return tensor.shape[0] if len(tensor.shape) > 1 else 1


def misshapen(name: str, tensor: GgufTensor) -> ModelError:
    return ModelError(
        f"{tensor.file} is damaged: {shown(name)} has the shape {list(tensor.shape)}; {REFETCH}"
    )


def layer_count(metadata: Metadata) -> int:
    if (layers := metadata.size("{arch}.block_count")) > MAX_LAYERS:
        raise metadata.wrong("{arch}.block_count", f"at most {MAX_LAYERS:,}")
    return layers


def _decoder(metadata: Metadata, tensors: Tensors, model_type: str, **more: object) -> Config:
    heads = metadata.size("{arch}.attention.head_count")
    usual = metadata.size("{arch}.embedding_length") // heads
    head_size = metadata.size("{arch}.attention.key_length", usual)
    rope = _rope(metadata, tensors)
    if (rotated := metadata.size("{arch}.rope.dimension_count", head_size)) != head_size:
        if model_type != "phi3":
            raise metadata.wrong("{arch}.rope.dimension_count", f"{head_size}, the size of a head")
        rope["partial_rotary_factor"] = rotated / head_size
    return {
        "model_type": model_type,
        "num_key_value_heads": metadata.size("{arch}.attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": metadata.number("{arch}.attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope,
        "pad_token_id": None,  # Some classes assume one beyond a small vocabulary.
        **more,
    }


def _rope(metadata: Metadata, tensors: Tensors) -> Config:
    """Takes the tensors that belong in the config out of `tensors`."""
    rope = {"rope_type": "default", "rope_theta": metadata.number("{arch}.rope.freq_base", 1e4)}
    length = metadata.size("{arch}.context_length")
    trained = metadata.size("{arch}.rope.scaling.original_context_length", length)
    factors = {}
    for name in ("rope_freqs", "rope_factors_short", "rope_factors_long"):
        if tensor := tensors.pop(f"{name}.weight", None):
            if len(tensor.shape) > 1 or tensor.shape[0] > 1024:
                raise misshapen(name, tensor)
            factors[name] = tensor.read().tolist()
    if factors:
        # Llama 3's scaling is stored as a divisor for each frequency, which LongRoPE can say too.
        short = factors.get("rope_factors_short", next(iter(factors.values())))
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": factors.get("rope_factors_long", short),
            "factor": length / trained,
            "attention_factor": metadata.number("{arch}.rope.scaling.attn_factor", 1),
            "original_max_position_embeddings": length if "rope_freqs" in factors else trained,
        }
    older = metadata.number("{arch}.rope.scale_linear", 1)
    factor = metadata.number("{arch}.rope.scaling.factor", older) or 1
    match metadata.text("{arch}.rope.scaling.type", "linear"):
        case "linear" if factor != 1:
            return rope | {"rope_type": "linear", "factor": factor}
        case "yarn":
            return rope | {
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": trained,
                "beta_fast": metadata.number("{arch}.rope.scaling.yarn_beta_fast", 32),
                "beta_slow": metadata.number("{arch}.rope.scaling.yarn_beta_slow", 1),
            }
        case "linear" | "none":
            return rope
    raise metadata.wrong("{arch}.rope.scaling.type", "none, linear or yarn")


def _layer_types(metadata: Metadata, period: int, first: int) -> list[str]:
    """Counting from `first`, each `period`th layer sees all, unless the file has a list."""
    key, layers = "{arch}.attention.sliding_window_pattern", layer_count(metadata)
    if not metadata.count("{arch}.attention.sliding_window", 0):
        return ["full_attention"] * layers
    if metadata.is_list(key):
        slides = metadata.numbers(key)[:layers].tolist()
    else:
        slides = [(first + layer) % metadata.size(key, period) for layer in range(layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _biases(tensors: Tensors) -> Config:
    flags = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return {key: True for key, name in flags.items() if name in tensors}


def _experts(metadata: Metadata, count_key: str = "num_local_experts") -> Config:
    return {
        count_key: metadata.size("{arch}.expert_count"),
        "num_experts_per_tok": metadata.size("{arch}.expert_used_count"),
    }


def _llama(metadata: Metadata, tensors: Tensors) -> Layout:
    """Mistral and Mixtral are stored as this too."""
    if not metadata.count("{arch}.expert_count", 0):
        config = _decoder(metadata, tensors, "llama", **_biases(tensors))
        return Layout("Llama", config, _DECODER, _ATTENTION | _MLP, pairs_rows=True)
    config = _decoder(metadata, tensors, "mixtral", **_experts(metadata))
    names = {"ffn_gate_inp": "block_sparse_moe.gate"} | {
        f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.w{number}"
        for number, part in enumerate(("gate", "down", "up"), 1)
    }
    return Layout("Mixtral", config, _DECODER, _ATTENTION | names, pairs_rows=True)


def _smollm3(metadata: Metadata, tensors: Tensors) -> Layout:
    config = _decoder(metadata, tensors, "smollm3", **_biases(tensors))
    usual = np.arange(1, layer_count(metadata) + 1) % 4
    rotates = metadata.numbers("{arch}.attention.rope_pattern", usual)[: len(usual)]
    config["no_rope_layers"] = [int(bool(each)) for each in rotates]
    return Layout("SmolLM3", config, _DECODER, _ATTENTION | _MLP, pairs_rows=True)


def _qwen2(metadata: Metadata, tensors: Tensors) -> Layout:
    return Layout("Qwen2", _decoder(metadata, tensors, "qwen2"), _DECODER, _ATTENTION | _MLP)


def _qwen3(metadata: Metadata, tensors: Tensors) -> Layout:
    config = _decoder(metadata, tensors, "qwen3", **_biases(tensors))
    outer, layer = _DECODER | {"cls.output": "score"}, _ATTENTION | _HEAD_NORMS | _MLP
    return Layout("Qwen3", config, outer, layer, score=("cls.output",))


def _qwen3_moe(metadata: Metadata, tensors: Tensors) -> Layout:
    config = _decoder(metadata, tensors, "qwen3_moe", **_experts(metadata, "num_experts"))
    config["moe_intermediate_size"] = metadata.size("{arch}.expert_feed_forward_length")
    config["norm_topk_prob"] = True
    names = {"ffn_gate_inp": "mlp.gate"} | {
        f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")
    }
    return Layout("Qwen3Moe", config, _DECODER, _ATTENTION | _HEAD_NORMS | names)


def _granite(metadata: Metadata, tensors: Tensors) -> Layout:
    experts = metadata.count("{arch}.expert_count", 0)
    config = _decoder(metadata, tensors, "granitemoe" if experts else "granite", **_biases(tensors))
    if not metadata.flag("{arch}.rope.scaling.finetuned", True):
        raise metadata.wrong("{arch}.rope.scaling.finetuned", "true, for rotary positions")
    config |= {
        "embedding_multiplier": metadata.number("{arch}.embedding_scale", 0) or 1.0,
        "residual_multiplier": metadata.number("{arch}.residual_scale", 0) or 1.0,
        "attention_multiplier": metadata.number("{arch}.attention.scale", 0)
        or config["head_dim"] ** -0.5,
        "logits_scaling": metadata.number("{arch}.logit_scale"),
    }
    if not experts:
        return Layout("Granite", config, _DECODER, _ATTENTION | _MLP, pairs_rows=True)
    names = {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_exps": "block_sparse_moe.input_linear",
        "ffn_up_exps": "block_sparse_moe.input_linear",
        "ffn_down_exps": "block_sparse_moe.output_linear",
    }
    config |= _experts(metadata)
    return Layout("GraniteMoe", config, _DECODER, _ATTENTION | names, pairs_rows=True)


def _phi3(metadata: Metadata, tensors: Tensors) -> Layout:
    window = metadata.count("{arch}.attention.sliding_window", 0)
    config = _decoder(metadata, tensors, "phi3", sliding_window=window or None)
    length = metadata.size("{arch}.context_length")
    trained = metadata.size("{arch}.rope.scaling.original_context_length", length)
    config["original_max_position_embeddings"] = trained
    names = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    return Layout("Phi3", config, _DECODER, _ATTENTION | _MLP | names)


def _gemma3(metadata: Metadata, tensors: Tensors) -> Layout:
    config, layers = _decoder(metadata, tensors, "gemma3_text"), layer_count(metadata)
    window = metadata.count("{arch}.attention.sliding_window", 0)
    local = metadata.number("{arch}.rope.freq_base_swa", 1e4)
    # The file does not say how attention is scaled. Only the model of 62 layers is unusual.
    usual = metadata.size("{arch}.embedding_length") // metadata.size("{arch}.attention.head_count")
    config |= {
        "query_pre_attn_scalar": usual if layers == 62 else config["head_dim"],
        "final_logit_softcapping": metadata.number("{arch}.final_logit_softcapping", 0) or None,
        "sliding_window": window or metadata.size("{arch}.context_length"),
        "layer_types": _layer_types(metadata, period=6, first=1),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local},
        },
    }
    norms = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    names = _ATTENTION | _HEAD_NORMS | _MLP | norms
    family = "Gemma3Text" if metadata.count("{arch}.pooling_type", 0) else "Gemma3"
    return Layout(family, config, _DECODER, names, added_to_norms=1)


def _embedding_gemma(metadata: Metadata, tensors: Tensors) -> Layout:
    layout = _gemma3(metadata, tensors)
    config = layout.config | {"use_bidirectional_attention": True}
    return replace(layout, family="Gemma3Text", config=config, encodes=True)


def _bert(metadata: Metadata, tensors: Tensors) -> Layout:
    """RoBERTa and XLM-R are stored without their unused positions, which makes BERTs of them."""
    if (types := tensors.get("token_types.weight")) is None:
        return _distilbert(metadata)
    config = {
        "model_type": "bert",
        "type_vocab_size": row_count(types),
        "layer_norm_eps": metadata.number("{arch}.attention.layer_norm_epsilon"),
    }
    outer = {
        "token_embd": "bert.embeddings.word_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "position_embd": "bert.embeddings.position_embeddings",
        "token_embd_norm": "bert.embeddings.LayerNorm",
        "cls": "bert.pooler.dense",
        "cls.output": "classifier",
    }
    layer = {
        **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }
    places = "bert.encoder.layer", "bert."
    return Layout("Bert", config, outer, layer, *places, encodes=True, score=("cls", "cls.output"))


def _distilbert(metadata: Metadata) -> Layout:
    outer = {
        "token_embd": "distilbert.embeddings.word_embeddings",
        "position_embd": "distilbert.embeddings.position_embeddings",
        "token_embd_norm": "distilbert.embeddings.LayerNorm",
        "cls": "pre_classifier",
        "cls.output": "classifier",
    }
    layer = {
        **{f"attn_{part}": f"attention.{part}_lin" for part in "qkv"},
        "attn_output": "attention.out_lin",
        "attn_output_norm": "sa_layer_norm",
        "ffn_up": "ffn.lin1",
        "ffn_down": "ffn.lin2",
        "layer_output_norm": "output_layer_norm",
    }
    places, score = ("distilbert.transformer.layer", "distilbert."), ("cls", "cls.output")
    config = {"model_type": "distilbert"}
    keys = {"hidden_size": "dim", "intermediate_size": "hidden_dim"}
    keys |= {"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
    return Layout("DistilBert", config, outer, layer, *places, encodes=True, score=score, keys=keys)


def _modern_bert(metadata: Metadata, tensors: Tensors) -> Layout:
    # The converter takes a config's `norm_eps` for that of an RMS norm.
    epsilon = metadata.number("{arch}.attention.layer_norm_rms_epsilon", 1e-5)
    config = {
        "model_type": "modernbert",
        "norm_eps": metadata.number("{arch}.attention.layer_norm_epsilon", epsilon),
        "local_attention": metadata.count("{arch}.attention.sliding_window", 0) or 128,
        "layer_types": _layer_types(metadata, period=3, first=0),
        "global_rope_theta": metadata.number("{arch}.rope.freq_base", 1e4),
        "local_rope_theta": metadata.number("{arch}.rope.freq_base_swa", 1e4),
        "hidden_activation": metadata.text("{arch}.hidden_activation", "gelu"),
        "classifier_pooling": POOLING.get(metadata.count("{arch}.classifier.pooling_type", 1)),
        "classifier_activation": metadata.text("{arch}.classifier.activation", "gelu"),
        "pad_token_id": None,
    }
    outer = {
        "token_embd": "model.embeddings.tok_embeddings",
        "token_embd_norm": "model.embeddings.norm",
        "output_norm": "model.final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    }
    layer = {"attn_norm": "attn_norm", "attn_qkv": "attn.Wqkv", "attn_output": "attn.Wo"}
    layer |= {"ffn_norm": "mlp_norm", "ffn_up": "mlp.Wi", "ffn_down": "mlp.Wo"}
    score = "cls", "cls.norm", "cls.output"
    return Layout("ModernBert", config, outer, layer, encodes=True, score=score)


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors], Layout]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "granite": _granite,
    "granitemoe": _granite,
    "phi3": _phi3,
    "gemma3": _gemma3,
    "gemma-embedding": _embedding_gemma,
    "bert": _bert,
    "modern-bert": _modern_bert,
}
