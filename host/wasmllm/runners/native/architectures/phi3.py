"""Phi-3 and Phi-4, which keep joined matrices, and may rotate only a part of each head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from wasmllm.runners.native import graph
from wasmllm.runners.native.architectures.mistral import Mistral
from wasmllm.runners.native.checkpoint import Checkpoint, split
from wasmllm.runners.native.graph import Value
from wasmllm.runners.native.rope import read_rope


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        super().__init__(checkpoint, bits)
        # The published folders still name their own copies of transformers' classes.
        self.config.ignore("auto_map", "original_max_position_embeddings")
        self.config.expect(lm_head_bias=False, full_attn_mod=1, interpolate_factor=1)

    def angles(self) -> list[Value | None]:
        return [graph.angles(*read_rope(self.config, self.head_size, partial=True))] * self.layers

    def project(self, normed: Value, at: str, bias: bool = False) -> Value:
        size = (self.heads + 2 * self.cached_heads) * self.head_size
        return self.linear(normed, at, bias, qkv=size)

    def feed_forward(self, normed: Value, at: str, layer: int) -> Value:
        inner = self.config.size("intermediate_size")
        joined = self.tensor(f"{at}.mlp.gate_up_proj.weight", 2 * inner, self.hidden)
        gate, up = (self.multiply(normed, [half], []) for half in split(joined, 2))
        gated = graph.product(graph.activate(gate, self.activation()), up)
        return self.linear(gated, f"{at}.mlp", False, down=self.hidden)
