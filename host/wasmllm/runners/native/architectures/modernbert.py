"""ModernBERT: an encoder with rotary positions, gates, and a window in most layers."""

from wasmllm.kernels.interface import RowKey
from wasmllm.runners.native import graph
from wasmllm.runners.native.checkpoint import Checkpoint, split
from wasmllm.runners.native.graph import Value
from wasmllm.runners.native.rope import read_layer_rope


class ModernBert:
    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        self.checkpoint, self.tensor, self.bits = checkpoint, checkpoint.tensor, bits
        self.config = config = checkpoint.config
        config.assume({"max_position_embeddings": 8192})
        self.root = checkpoint.root("embeddings.tok_embeddings.weight", "", "model.")
        self.hidden = config.size("hidden_size", 768)
        # A middle layer makes an attention sink of the first token, or does not. A short text often
        # lies on that steep edge, where 8-bit weights turn its embedding by several degrees.
        self.fine = checkpoint.head == "none"
        # Keys of other heads and of training, and two that transformers has never read.
        config.ignore("classifier_pooling", "classifier_activation", "classifier_bias")
        config.ignore("decoder_bias", "tie_word_embeddings", "initializer_cutoff_factor")
        config.ignore("sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad")
        config.ignore("deterministic_flash_attn", "reference_compile")
        config.ignore("layer_norm_eps", "position_embedding_type")
        checkpoint.skip(r"(head|decoder)\..*")

    def describe(self) -> Value:
        config, hidden = self.config, self.hidden
        heads = config.size("num_attention_heads", 12)
        if hidden % heads:
            raise config.unknown("num_attention_heads")
        size, bias = hidden // heads, config.flag("attention_bias")
        far, near = (
            graph.angles(*read_layer_rope(config, kind, size, theta, scaled=True))
            for kind, theta in (
                ("full_attention", config.number("global_rope_theta", 160_000)),
                ("sliding_attention", config.number("local_rope_theta", 10_000)),
            )
        )
        name = f"{self.root}embeddings.tok_embeddings.weight"
        table = self.tensor(name, config.size("vocab_size", 50368), hidden)
        stream = self._norm(graph.lookup(table, RowKey.TOKEN), f"{self.root}embeddings.norm")
        for layer, window in enumerate(self._windows()):
            at = f"{self.root}layers.{layer}"
            normed = self._norm(stream, f"{at}.attn_norm") if layer else stream
            projections = self._linear(normed, f"{at}.attn.Wqkv", 3 * hidden, bias)
            shape = graph.Attention(heads, heads, size, cache=0, causal=False, window=window)
            attended = graph.attend(projections, shape, near if window else far)
            stream = graph.add(stream, self._linear(attended, f"{at}.attn.Wo", hidden, bias))
            stream = graph.add(stream, self._mlp(self._norm(stream, f"{at}.mlp_norm"), f"{at}.mlp"))
        states = self._norm(stream, f"{self.root}final_norm")
        return self._classify(states) if self.checkpoint.head == "labels" else states

    def _windows(self) -> list[int]:
        layers = self.checkpoint.layer_count("num_hidden_layers", 22)
        period = self.config.size("global_attn_every_n_layers", 3)
        window = self.config.size("local_attention", 128) // 2 + 1
        return self.config.windows(window, [layer % period != 0 for layer in range(layers)])

    def _mlp(self, normed: Value, at: str) -> Value:
        inner, bias = self.config.size("intermediate_size", 1152), self.config.flag("mlp_bias")
        [weight], biases = self.checkpoint.linear(self.hidden, [(f"{at}.Wi", 2 * inner)], bias=bias)
        gate, up = (
            graph.linear(normed, [half], half_biases, self.bits, refined=True, fine=self.fine)
            for half, *half_biases in zip(*(split(t, 2) for t in (weight, *biases)), strict=True)
        )
        gate = graph.activate(gate, self.config.activation("hidden_activation", "gelu"))
        return self._linear(graph.product(gate, up), f"{at}.Wo", self.hidden, bias)

    def _classify(self, states: Value) -> Value:
        config = self.config
        pooling = config.get("classifier_pooling", "cls")
        if pooling not in ("cls", "mean"):
            raise config.unknown("classifier_pooling")
        pooled = graph.wanted(states) if pooling == "cls" else graph.average(states)
        dense = self._linear(pooled, "head.dense", self.hidden, config.flag("classifier_bias"), 8)
        dense = graph.activate(dense, config.activation("classifier_activation", "gelu"))
        return self._linear(self._norm(dense, "head.norm"), "classifier", config.labels(), True, 8)

    def _norm(self, source: Value, name: str) -> Value:
        weight = self.tensor(f"{name}.weight", self.hidden)
        bias = self.tensor(f"{name}.bias", self.hidden) if self.config.flag("norm_bias") else None
        return graph.layer_norm(source, weight, bias, self.config.number("norm_eps", 1e-5))

    def _linear(
        self, source: Value, name: str, size: int, bias: bool, bits: int | None = None
    ) -> Value:
        layer = self.checkpoint.linear(source.size, [(name, size)], bias=bias)
        return graph.linear(source, *layer, bits or self.bits, refined=True, fine=self.fine)
