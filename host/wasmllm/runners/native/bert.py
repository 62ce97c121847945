"""BERT, as an encoder or with a sequence classification head."""

from wasmllm.kernels.interface import Activation, RowKey
from wasmllm.runners.native import graph
from wasmllm.runners.native.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint, classifies: bool, bits: int) -> graph.Value:
    config, tensor = checkpoint.config, checkpoint.tensor
    hidden, inner = config.size("hidden_size", 768), config.size("intermediate_size", 3072)
    layers, count = config.size("num_hidden_layers", 12), config.size("num_attention_heads", 12)
    if hidden % count:
        raise config.unknown("num_attention_heads")
    epsilon = config.number("layer_norm_eps", 1e-12)
    activation = config.activation("hidden_act", "gelu")
    config.expect(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    config.flag("tie_word_embeddings")  # Concerns only the masked language model's head.
    root = "bert." if "bert.embeddings.word_embeddings.weight" in checkpoint else ""
    checkpoint.skip(r"(bert\.)?(pooler\..*|embeddings\.(position|token_type)_ids)|cls\..*")

    def embed(name: str, key: RowKey, rows: int) -> graph.Value:
        return graph.lookup(tensor(f"{root}embeddings.{name}_embeddings.weight", rows, hidden), key)

    def norm(source: graph.Value, name: str) -> graph.Value:
        legacy = f"{name}.LayerNorm.gamma" in checkpoint
        weight, bias = (
            tensor(f"{name}.LayerNorm.{part}", hidden)
            for part in (("gamma", "beta") if legacy else ("weight", "bias"))
        )
        return graph.layer_norm(source, weight, bias, epsilon)

    def linear(
        source: graph.Value, size: int, *names: str, bits: int = bits, refined: bool = True
    ) -> graph.Value:
        layers = checkpoint.linear(source.size, [(name, size) for name in names], bias=True)
        return graph.linear(source, *layers, bits, refined=refined)

    stream = embed("word", RowKey.TOKEN, config.size("vocab_size", 30522))
    types = embed("token_type", RowKey.TOKEN_TYPE, config.size("type_vocab_size", 2))
    positions = embed("position", RowKey.POSITION, config.size("max_position_embeddings", 512))
    stream = norm(graph.add(graph.add(stream, types), positions), f"{root}embeddings")
    # Nothing outlives a layer, so they all use the same cache.
    attention = graph.Attention(count, count, hidden // count, cache=0, causal=False)
    for layer in range(layers):
        at, narrows = f"{root}encoder.layer.{layer}", classifies and layer == layers - 1
        parts = (f"{at}.attention.self.{part}" for part in ("query", "key", "value"))
        attended = graph.attend(linear(stream, hidden, *parts), attention, only_wanted=narrows)
        stream = graph.wanted(stream) if narrows else stream
        change = linear(attended, hidden, f"{at}.attention.output.dense", refined=False)
        stream = norm(graph.add(stream, change), f"{at}.attention.output")

        activated = graph.activate(linear(stream, inner, f"{at}.intermediate.dense"), activation)
        change = linear(activated, hidden, f"{at}.output.dense")
        stream = norm(graph.add(stream, change), f"{at}.output")

    if not classifies:
        return stream
    names = config.get("id2label")
    labels = len(names) if isinstance(names, dict) else config.size("num_labels", 2)
    pooled = graph.activate(linear(stream, hidden, f"{root}pooler.dense", bits=8), Activation.TANH)
    return linear(pooled, labels, "classifier", bits=8, refined=False)
