"""BERT, as an encoder or with a sequence classification head."""

from wasmllm.kernels.interface import Activation, RowKey
from wasmllm.runners.native.checkpoint import Checkpoint
from wasmllm.runners.native.graph import Floats, Graph, Heads


def describe(checkpoint: Checkpoint, classifies: bool, bits: int) -> Graph:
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

    graph = Graph(Heads(count, count, hidden // count), bits)
    stream = graph.floats(hidden)
    normed = graph.blocks(hidden, refined=True)
    activated = graph.blocks(inner, refined=True)
    projections = graph.floats(3 * hidden)
    attended = graph.floats(hidden), graph.blocks(hidden)

    def normalize(stream: Floats, name: str) -> None:
        legacy = f"{name}.LayerNorm.gamma" in checkpoint
        weight, bias = (
            tensor(f"{name}.LayerNorm.{part}", hidden)
            for part in (("gamma", "beta") if legacy else ("weight", "bias"))
        )
        graph.layer_norm(stream, weight, bias, epsilon, normed)

    for name, key, rows in (
        ("word", RowKey.TOKEN, config.size("vocab_size", 30522)),
        ("token_type", RowKey.TOKEN_TYPE, config.size("type_vocab_size", 2)),
        ("position", RowKey.POSITION, config.size("max_position_embeddings", 512)),
    ):
        graph.embed(tensor(f"{root}embeddings.{name}_embeddings.weight", rows, hidden), key, stream)
    normalize(stream, f"{root}embeddings")

    for layer in range(layers):
        at = f"{root}encoder.layer.{layer}"
        parts = [(f"{at}.attention.self.{part}", hidden) for part in ("query", "key", "value")]
        graph.multiply(normed, *checkpoint.linear(hidden, parts, bias=True), projections)
        # Nothing outlives a layer, so they all use the same cache.
        graph.remember(projections, 0)
        if classifies and layer == layers - 1:
            stream = graph.keep_wanted(stream)
        graph.attend(projections, 0, *attended, causal=False)
        parts = [(f"{at}.attention.output.dense", hidden)]
        graph.multiply_add(attended[1], *checkpoint.linear(hidden, parts, bias=True), stream)
        normalize(stream, f"{at}.attention.output")

        parts = [(f"{at}.intermediate.dense", inner)]
        graph.multiply(normed, *checkpoint.linear(hidden, parts, bias=True), activated, activation)
        parts = [(f"{at}.output.dense", hidden)]
        graph.multiply_add(activated, *checkpoint.linear(inner, parts, bias=True), stream)
        normalize(stream, f"{at}.output")

    if classifies:
        names = config.get("id2label")
        labels = len(names) if isinstance(names, dict) else config.size("num_labels", 2)
        graph.bits = 8
        pooled = graph.blocks(hidden)
        pooler = checkpoint.linear(hidden, [(f"{root}pooler.dense", hidden)], bias=True)
        graph.multiply(normed, *pooler, pooled, Activation.TANH)
        classifier = checkpoint.linear(hidden, [("classifier", labels)], bias=True)
        graph.multiply(pooled, *classifier, graph.result(labels))
    else:
        graph.copy(stream, graph.result(hidden))
    checkpoint.skip(r"(bert\.)?(pooler\..*|embeddings\.(position|token_type)_ids)|cls\..*")
    return graph
