"""BERT, as an encoder or with a classifier's head, in parts that its relatives replace."""

from dataclasses import dataclass

from wasmllm.kernels.interface import Activation, RowKey
from wasmllm.runners.native import graph
from wasmllm.runners.native.checkpoint import Checkpoint
from wasmllm.runners.native.graph import Value


@dataclass(frozen=True)
class Names:
    """Of the modules: those of a layer, after its number, and then the classifier's two."""

    roots: tuple[str, ...] = ("", "bert.")
    layers: str = "encoder.layer"
    projections: tuple[str, ...] = tuple(
        f"attention.self.{part}" for part in ("query", "key", "value")
    )
    attended: str = "attention.output.dense"
    attended_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    down_norm: str = "output.LayerNorm"
    pooler: str = "bert.pooler.dense"
    classifier: str = "classifier"


class Bert:
    names = Names()
    pooler_activation = Activation.TANH

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        self.checkpoint, self.tensor, self.bits = checkpoint, checkpoint.tensor, bits
        self.config = config = checkpoint.config
        self.root = checkpoint.root("embeddings.word_embeddings.weight", *self.names.roots)
        self.hidden = config.size("hidden_size", 768)
        self.heads = config.size("num_attention_heads", 12)
        if self.hidden % self.heads:
            raise config.unknown("num_attention_heads")
        self.epsilon = config.number("layer_norm_eps", 1e-12)
        config.expect(
            position_embedding_type="absolute", is_decoder=False, add_cross_attention=False
        )
        config.flag("tie_word_embeddings")  # Concerns only the masked language model's head.
        checkpoint.skip(r"(\w+\.)?(pooler\..*|embeddings\.(position|token_type)_ids)")
        checkpoint.skip(r"(cls|lm_head|vocab_(transform|layer_norm|projector))\..*")

    def describe(self) -> Value:
        config, names, hidden = self.config, self.names, self.hidden
        layers = self.checkpoint.layer_count("num_hidden_layers", 12)
        inner = config.size("intermediate_size", 3072)
        activation = config.activation("hidden_act", "gelu")
        classifies = self.checkpoint.head == "labels"

        stream = self.embed("word", RowKey.TOKEN, config.size("vocab_size", 30522))
        for term in (self.token_types(), self.positions()):
            stream = graph.add(stream, term) if term else stream
        stream = self.norm(stream, f"{self.root}embeddings.LayerNorm")
        # Nothing outlives a layer, so they all use the same cache.
        shape = graph.Attention(self.heads, self.heads, hidden // self.heads, cache=0, causal=False)
        biases = self.distance_biases()
        for layer in range(layers):
            at, narrows = f"{self.root}{names.layers}.{layer}.", classifies and layer == layers - 1
            projections = self.linear(stream, hidden, *(at + part for part in names.projections))
            attended = graph.attend(projections, shape, biases=biases, only_wanted=narrows)
            stream = graph.wanted(stream) if narrows else stream
            change = self.linear(attended, hidden, at + names.attended, refined=False)
            stream = self.norm(graph.add(stream, change), at + names.attended_norm)

            activated = graph.activate(self.linear(stream, inner, at + names.up), activation)
            change = self.linear(activated, hidden, at + names.down)
            stream = self.norm(graph.add(stream, change), at + names.down_norm)

        if not classifies:
            return stream
        pooled = self.linear(stream, hidden, names.pooler, bits=8)
        pooled = graph.activate(pooled, self.pooler_activation)
        return self.linear(pooled, config.labels(), names.classifier, bits=8, refined=False)

    def token_types(self) -> Value | None:
        return self.embed("token_type", RowKey.TOKEN_TYPE, self.config.size("type_vocab_size", 2))

    def positions(self) -> Value:
        count = self.config.size("max_position_embeddings", 512)
        return self.embed("position", RowKey.POSITION, count)

    def distance_biases(self) -> graph.Floats | None:
        return None

    def embed(self, name: str, key: RowKey, rows: int) -> Value:
        table = self.tensor(f"{self.root}embeddings.{name}_embeddings.weight", rows, self.hidden)
        return graph.lookup(table, key)

    def norm(self, source: Value, name: str) -> Value:
        parts = ("gamma", "beta") if f"{name}.gamma" in self.checkpoint else ("weight", "bias")
        weight, bias = (self.tensor(f"{name}.{part}", self.hidden) for part in parts)
        return graph.layer_norm(source, weight, bias, self.epsilon)

    def linear(
        self, source: Value, size: int, *names: str, bits: int | None = None, refined: bool = True
    ) -> Value:
        layers = self.checkpoint.linear(source.size, [(name, size) for name in names], bias=True)
        return graph.linear(source, *layers, bits or self.bits, refined=refined)
