"""Tiny random models of the native runner's other architectures, in their configs' variants."""

from dataclasses import replace

from tests.support.tiny_models import RECIPES, Recipe

_SHAPE = {**RECIPES["bert"].config, "intermediate_size": 200}
_DECODER = {**_SHAPE, "num_key_value_heads": 2}
_DEEP = {**_DECODER, "num_hidden_layers": 4}
_GRANITE = {
    **_DECODER,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.08,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.05,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 72}
_QWEN_EXPERTS = {
    **_DECODER,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
_GEMMA = {**_DEEP, "head_dim": 48, "query_pre_attn_scalar": 90, "sliding_window": 20}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_4 = {
    "rope_parameters": None,
    "layer_types": None,
    "_sliding_window_pattern": None,
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 40.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "cache_implementation": "hybrid",
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_PHI_4 = {
    "rope_parameters": None,
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 128,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + index / 4 for index in range(12)],
        "long_factor": [9.0] * 12,
    },
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "lm_head_bias": False,
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
}
_MODERN = {**_SHAPE, "num_hidden_layers": 3, "local_attention": 14}
_MODERN_4 = {
    "rope_parameters": None,
    "layer_types": None,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 900.0,
    "local_rope_theta": 20.0,
}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_DISTIL = {"dim": 128, "hidden_dim": 200, "n_layers": 2, "n_heads": 4}
_ONE_TYPE = {**_SHAPE, "type_vocab_size": 1}
_ONE_LABEL = {"num_labels": 1}

DENSE = {
    "smollm3": Recipe("SmolLM3ForCausalLM", _DEEP),
    "smollm3-windows": Recipe(
        "SmolLM3ForCausalLM",
        {**_DEEP, **_BIASES, "use_sliding_window": True, "sliding_window": 20},
        rewrite={"no_rope_layers": None, "layer_types": None, "no_rope_layer_interval": 2},
    ),
    "smollm3-listed": Recipe(
        "SmolLM3ForCausalLM",
        {**_DECODER, "no_rope_layers": [0, 1], "tie_word_embeddings": False},
        rewrite={"rope_parameters": None},
    ),
    "granite": Recipe("GraniteForCausalLM", _GRANITE),
    "granite-tied-biases": Recipe(
        "GraniteForCausalLM", {**_GRANITE, **_BIASES, "tie_word_embeddings": True}
    ),
    "phi3": Recipe("Phi3ForCausalLM", {**_SHAPE, "sliding_window": 20}),
    "phi4-mini": Recipe(
        "Phi3ForCausalLM", {**_DECODER, "tie_word_embeddings": True}, rewrite=_PHI_4
    ),
    "gemma3": Recipe("Gemma3ForCausalLM", {**_GEMMA, **_ALTERNATING}, dtype="bfloat16"),
    "gemma3-v4": Recipe("Gemma3ForCausalLM", {**_GEMMA, "attention_bias": True}, rewrite=_GEMMA_4),
    "gemma3-with-vision": Recipe(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": {**_GEMMA, **_ALTERNATING, "vocab_size": 512},
            "vision_config": {**_VISION, "num_attention_heads": 1},
        },
        rewrite={"vocab_size": None},
    ),
}

MIXTURES = {
    "mixtral": RECIPES["mixtral"],
    "mixtral-window": Recipe(
        "MixtralForCausalLM", {**_DECODER, **_EXPERTS, "sliding_window": 20}, dtype="float16"
    ),
    "granitemoe": Recipe("GraniteMoeForCausalLM", {**_GRANITE, **_EXPERTS}, dtype="bfloat16"),
    "granitemoe-all-chosen": Recipe(
        "GraniteMoeForCausalLM",
        {**_GRANITE, **_EXPERTS, "num_experts_per_tok": 6, "attention_bias": True},
    ),
    "qwen3-moe": Recipe("Qwen3MoeForCausalLM", {**_QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3-moe-some-dense": Recipe(
        "Qwen3MoeForCausalLM",
        {**_QWEN_EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 20, "head_dim": 48},
    ),
}

EMBEDDERS = {
    "roberta": Recipe("RobertaForMaskedLM", _SHAPE, "unigram-wrapped"),
    "camembert": Recipe("CamembertModel", {**_ONE_TYPE, "pad_token_id": 5}, "unigram-wrapped"),
    "xlm-roberta": RECIPES["xlm-roberta"],
    "mpnet": RECIPES["mpnet"],
    "mpnet-masked-lm": Recipe("MPNetForMaskedLM", _SHAPE, "unigram-wrapped"),
    "distilbert": Recipe("DistilBertModel", _DISTIL, "wordpiece"),
    "distilbert-relu": Recipe(
        "DistilBertForMaskedLM",
        {**_DISTIL, "activation": "relu", "sinusoidal_pos_embds": True},
        "wordpiece",
    ),
    "modernbert": Recipe("ModernBertModel", _MODERN, "wordpiece"),
    "modernbert-v4-biases": Recipe(
        "ModernBertForMaskedLM", {**_MODERN, **_BIASES, "norm_bias": True}, "wordpiece", _MODERN_4
    ),
    "qwen3-encoder": RECIPES["qwen3-encoder"],
    "gemma3-bidirectional": Recipe(
        "Gemma3TextModel", {**_GEMMA, **_ALTERNATING, "use_bidirectional_attention": True}
    ),
}

CLASSIFIERS = {
    f"{name}-reranker": replace(
        EMBEDDERS[name.removesuffix("-mean")],
        architecture=f"{family}ForSequenceClassification",
        config=EMBEDDERS[name.removesuffix("-mean")].config | _ONE_LABEL | config,
    )
    for name, family, config in (
        ("roberta", "Roberta", {}),
        ("xlm-roberta", "XLMRoberta", {}),
        ("mpnet", "MPNet", {}),
        ("distilbert", "DistilBert", {}),
        ("modernbert", "ModernBert", {}),
        ("modernbert-mean", "ModernBert", {"classifier_pooling": "mean", "classifier_bias": True}),
        ("qwen3-encoder", "Qwen3", {"pad_token_id": 3}),
    )
}
