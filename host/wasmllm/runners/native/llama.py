"""Llama, and its relatives Mistral, Qwen2 and Qwen3."""

from wasmllm.kernels.interface import RowKey
from wasmllm.runners.native import graph
from wasmllm.runners.native.checkpoint import Checkpoint, Settings
from wasmllm.runners.native.rope import read_rope

FAMILY = {
    # What transformers assumes where a config is silent, as far as the members differ.
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}


def describe(checkpoint: Checkpoint, member: str, bits: int) -> graph.Value:
    config, tensor = checkpoint.config, checkpoint.tensor

    def size(key: str, fallback: int | None = None) -> int:
        return config.size(key, fallback if key in config else FAMILY[member].get(key, fallback))

    hidden, inner = size("hidden_size", 4096), size("intermediate_size")
    vocabulary, layers = size("vocab_size"), size("num_hidden_layers", 32)
    heads = size("num_attention_heads", 32)
    cached_heads, head_size = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    sizes = {"q": heads * head_size, "k": cached_heads * head_size, "v": cached_heads * head_size}
    epsilon = config.number("rms_norm_eps", 1e-6)
    activation = config.activation("hidden_act", "silu")
    attention_bias = member in ("llama", "qwen3") and config.flag("attention_bias")
    mlp_bias = member == "llama" and config.flag("mlp_bias")
    config.expect(attention_bias=attention_bias, mlp_bias=mlp_bias, use_mrope=False)
    angles = graph.angles(*read_rope(config, head_size, size("max_position_embeddings", 2048)))

    def norm(source: graph.Value, name: str) -> graph.Value:
        return graph.rms_norm(source, tensor(f"{name}.weight", hidden), epsilon)

    def linear(source: graph.Value, at: str, bias: bool, **sizes: int) -> graph.Value:
        parts = [(f"{at}.{part}_proj", size) for part, size in sizes.items()]
        return graph.linear(source, *checkpoint.linear(source.size, parts, bias=bias), bits)

    embeddings = tensor("model.embed_tokens.weight", vocabulary, hidden)
    stream = graph.lookup(embeddings, RowKey.TOKEN)
    for layer, window in enumerate(_windows(config, member, layers)):
        at, last = f"model.layers.{layer}", layer == layers - 1
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        shape = graph.Attention(heads, cached_heads, head_size, layer, causal=True, window=window)
        normed = norm(stream, f"{at}.input_layernorm")
        projections = linear(normed, attention, attention_bias or member == "qwen2", **sizes)
        norms = [
            tensor(f"{attention}.{part}_norm.weight", head_size)
            for part in ("qk" if member == "qwen3" else "")
        ]
        attended = graph.attend(projections, shape, angles, norms, epsilon, only_wanted=last)
        stream = graph.wanted(stream) if last else stream
        stream = graph.add(stream, linear(attended, attention, attention_bias, o=hidden))

        normed = norm(stream, f"{at}.post_attention_layernorm")
        gate = graph.activate(linear(normed, mlp, mlp_bias, gate=inner), activation)
        gated = graph.product(gate, linear(normed, mlp, mlp_bias, up=inner))
        stream = graph.add(stream, linear(gated, mlp, mlp_bias, down=hidden))

    tied = config.flag("tie_word_embeddings") and "lm_head.weight" not in checkpoint
    head = embeddings if tied else tensor("lm_head.weight", vocabulary, hidden)
    checkpoint.skip(r".*\.rotary_emb\.inv_freq")
    # Errors in the output layer go straight into the logits, so it always has 8 bits.
    return graph.linear(norm(stream, "model.norm"), [head], [], bits=8)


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
