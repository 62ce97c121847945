"""Llama, and its relatives Mistral, Qwen2 and Qwen3."""

from wasmllm.kernels.interface import RowKey
from wasmllm.runners.native.checkpoint import Checkpoint, Settings
from wasmllm.runners.native.graph import Graph, Heads
from wasmllm.runners.native.rope import read_rope

FAMILY = {
    # What transformers assumes where a config is silent, as far as the members differ.
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}


def describe(checkpoint: Checkpoint, member: str, bits: int) -> Graph:
    config, tensor, linear = checkpoint.config, checkpoint.tensor, checkpoint.linear

    def size(key: str, fallback: int | None = None) -> int:
        return config.size(key, fallback if key in config else FAMILY[member].get(key, fallback))

    hidden, inner = size("hidden_size", 4096), size("intermediate_size")
    vocabulary, layers = size("vocab_size"), size("num_hidden_layers", 32)
    query_heads = size("num_attention_heads", 32)
    heads = Heads(
        queries=query_heads,
        cached=size("num_key_value_heads", query_heads),
        size=size("head_dim", hidden // query_heads),
    )
    query_size, key_size = heads.queries * heads.size, heads.cached * heads.size
    epsilon = config.number("rms_norm_eps", 1e-6)
    activation = config.activation("hidden_act", "silu")
    attention_bias = member in ("llama", "qwen3") and config.flag("attention_bias")
    mlp_bias = member == "llama" and config.flag("mlp_bias")
    config.expect(attention_bias=attention_bias, mlp_bias=mlp_bias, use_mrope=False)
    frequencies, rope_scale = read_rope(config, heads.size, size("max_position_embeddings", 2048))

    graph = Graph(heads, bits)
    stream = graph.floats(hidden)
    normed = graph.blocks(hidden)
    gated = graph.blocks(inner)
    projections = graph.floats(query_size + 2 * key_size)
    attended = graph.floats(query_size), graph.blocks(query_size)

    embeddings = tensor("model.embed_tokens.weight", vocabulary, hidden)
    graph.embed(embeddings, RowKey.TOKEN, stream)
    angles = graph.angles(frequencies, rope_scale)
    for layer, window in enumerate(_windows(config, member, layers)):
        at = f"model.layers.{layer}"
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        graph.rms_norm(stream, tensor(f"{at}.input_layernorm.weight", hidden), epsilon, normed)
        sizes = {"q": query_size, "k": key_size, "v": key_size}
        parts = [(f"{attention}.{part}_proj", size) for part, size in sizes.items()]
        bias = attention_bias or member == "qwen2"
        graph.multiply(normed, *linear(hidden, parts, bias=bias), projections)
        norms = [
            tensor(f"{attention}.{part}_norm.weight", heads.size)
            for part in ("qk" if member == "qwen3" else "")
        ]
        graph.remember(projections, layer, angles, norms, epsilon)
        if layer == layers - 1:
            stream = graph.keep_wanted(stream)
        graph.attend(projections, layer, *attended, causal=True, window=window)
        parts = [(f"{attention}.o_proj", hidden)]
        graph.multiply_add(attended[1], *linear(query_size, parts, bias=attention_bias), stream)

        weight = tensor(f"{at}.post_attention_layernorm.weight", hidden)
        graph.rms_norm(stream, weight, epsilon, normed)
        parts = [(f"{mlp}.gate_proj", inner), (f"{mlp}.up_proj", inner)]
        graph.multiply(normed, *linear(hidden, parts, bias=mlp_bias), gated, activation, gated=True)
        parts = [(f"{mlp}.down_proj", hidden)]
        graph.multiply_add(gated, *linear(inner, parts, bias=mlp_bias), stream)

    # Errors in the output layer go straight into the logits, so it always has 8 bits.
    graph.bits = 8
    graph.rms_norm(stream, tensor("model.norm.weight", hidden), epsilon, normed)
    tied = config.flag("tie_word_embeddings") and "lm_head.weight" not in checkpoint
    head = embeddings if tied else tensor("lm_head.weight", vocabulary, hidden)
    graph.multiply(normed, [head], [], graph.result(vocabulary))
    checkpoint.skip(r".*\.rotary_emb\.inv_freq")
    return graph


def _windows(config: Settings, member: str, layers: int) -> list[int]:
    """How many positions each layer attends to; 0 for all."""
    if member == "llama":
        return [0] * layers
    unlimited = config.get("sliding_window") is None and "sliding_window" in config
    if member == "mistral":
        return [0 if unlimited else config.size("sliding_window", 4096)] * layers
    slides = config.flag("use_sliding_window") and not unlimited
    window = config.size("sliding_window", 4096) if slides else 0
    first = config.get("max_window_layers", 28)
    if not isinstance(first, int):
        raise config.unknown("max_window_layers")
    kinds = config.get("layer_types")
    if kinds is None:
        return [window if layer >= first else 0 for layer in range(layers)]
    known = ("full_attention", "sliding_attention") if slides else ("full_attention",)
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise config.unknown("layer_types")
    return [window if kind == "sliding_attention" else 0 for kind in kinds]
