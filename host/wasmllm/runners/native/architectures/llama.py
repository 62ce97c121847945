"""Llama, in parts that the other decoders replace. Any of them may generate, embed or rerank."""

from collections.abc import Mapping
from typing import Any, ClassVar

from wasmllm.kernels.interface import Activation, RowKey
from wasmllm.runners.native import graph
from wasmllm.runners.native.checkpoint import Checkpoint
from wasmllm.runners.native.graph import Value
from wasmllm.runners.native.rope import read_rope
from wasmllm.runners.native.weights import Vector
from wasmllm.store.weights import StoredTensor


class Llama:
    defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers assumes where a config is silent, as far as it differs from Llama."""
    switches: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    """Those of the two that transformers heeds."""
    normalizes_heads = False
    causal = True
    roots: ClassVar[tuple[str, ...]] = ("model.", "")
    output_layer = "lm_head.weight"

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        self.checkpoint, self.tensor, self.bits = checkpoint, checkpoint.tensor, bits
        self.config = config = checkpoint.config
        config.assume(self.defaults)
        self.root = checkpoint.root("embed_tokens.weight", *self.roots)
        self.hidden = config.size("hidden_size", 4096)
        self.layers = checkpoint.layer_count("num_hidden_layers", 32)
        self.heads = config.size("num_attention_heads", 32)
        self.cached_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.hidden // self.heads)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.attention_bias = "attention_bias" in self.switches and config.flag("attention_bias")
        self.mlp_bias = "mlp_bias" in self.switches and config.flag("mlp_bias")
        config.expect(attention_bias=self.attention_bias, mlp_bias=self.mlp_bias, use_mrope=False)
        checkpoint.skip(r".*\.rotary_emb\.inv_freq")

    def describe(self) -> Value:
        head, size = self.checkpoint.head, self.config.size("vocab_size")
        embeddings = self.tensor(f"{self.root}embed_tokens.weight", size, self.hidden)
        stream = graph.lookup(embeddings, RowKey.TOKEN, scale=self.embedding_scale())
        for layer, (window, angles) in enumerate(zip(self.windows(), self.angles(), strict=True)):
            at, narrows = f"{self.root}layers.{layer}", head != "none" and layer == self.layers - 1
            # Only a generator comes back to its keys and values.
            cache = layer if self.checkpoint.generates else 0
            shape = graph.Attention(
                self.heads, self.cached_heads, self.head_size, cache, self.causal, window
            )
            change = self.attend(stream, at, shape, angles, narrows)
            stream = graph.add(graph.wanted(stream) if narrows else stream, change)
            stream = graph.add(stream, self.transform(stream, at, layer))

        tied = self.config.flag("tie_word_embeddings") and self.output_layer not in self.checkpoint
        self.checkpoint.skip(self.output_layer)
        if head == "none":
            return self.norm(stream, f"{self.root}norm")
        if head == "labels":
            weight, factor = self.tensor("score.weight", self.config.labels(), self.hidden), 1.0
        else:
            weight = embeddings if tied else self.tensor(self.output_layer, size, self.hidden)
            factor = self.logit_scale()
        # Errors in the output layer go straight into the logits, so it always has 8 bits.
        return graph.linear(self.norm(stream, f"{self.root}norm", factor), [weight], [], bits=8)

    def attend(
        self, stream: Value, at: str, shape: graph.Attention, angles: Value | None, narrows: bool
    ) -> Value:
        attention = f"{at}.self_attn"
        projections = self.project(self.norm(stream, f"{at}.input_layernorm"), attention)
        norms = [
            self.norm_weight(f"{attention}.{part}_norm", self.head_size)
            for part in ("qk" if self.normalizes_heads else "")
        ]
        attended = graph.attend(
            projections,
            shape,
            angles,
            norms,
            self.epsilon,
            scale=self.attention_scale(),
            only_wanted=narrows,
        )
        return self.linear(attended, attention, self.attention_bias, o=self.hidden)

    def project(self, normed: Value, at: str, bias: bool = False) -> Value:
        queries, cached = self.heads * self.head_size, self.cached_heads * self.head_size
        return self.linear(normed, at, bias or self.attention_bias, q=queries, k=cached, v=cached)

    def transform(self, stream: Value, at: str, layer: int) -> Value:
        return self.feed_forward(self.norm(stream, f"{at}.post_attention_layernorm"), at, layer)

    def feed_forward(self, normed: Value, at: str, layer: int) -> Value:
        mlp, inner, bias = f"{at}.mlp", self.config.size("intermediate_size"), self.mlp_bias
        gate = graph.activate(self.linear(normed, mlp, bias, gate=inner), self.activation())
        gated = graph.product(gate, self.linear(normed, mlp, bias, up=inner))
        return self.linear(gated, mlp, bias, down=self.hidden)

    def windows(self) -> list[int]:
        """How many positions each layer attends to; 0 for all."""
        return [0] * self.layers

    def angles(self) -> list[Value | None]:
        return [graph.angles(*read_rope(self.config, self.head_size))] * self.layers

    def activation(self) -> Activation:
        return self.config.activation("hidden_act", "silu")

    def embedding_scale(self) -> float:
        return 1

    def attention_scale(self) -> float | None:
        return None

    def logit_scale(self) -> float:
        return 1

    def norm(self, source: Value, name: str, factor: float = 1) -> Value:
        return graph.rms_norm(source, self.norm_weight(name, self.hidden, factor), self.epsilon)

    def norm_weight(self, name: str, size: int, factor: float = 1) -> Vector:
        return graph.vector(self.tensor(f"{name}.weight", size), factor=factor)

    def linear(self, source: Value, at: str, bias: bool, **sizes: int) -> Value:
        parts = [(f"{at}.{part}_proj", size) for part, size in sizes.items()]
        return self.multiply(source, *self.checkpoint.linear(source.size, parts, bias=bias))

    def multiply(
        self, source: Value, weights: list[StoredTensor], biases: list[StoredTensor]
    ) -> Value:
        refined = not self.checkpoint.generates
        return graph.linear(source, weights, biases, self.bits, refined=refined)
