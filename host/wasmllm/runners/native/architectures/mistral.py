"""Mistral, whose layers may all have a window, and its mixture of experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from wasmllm.runners.native import graph
from wasmllm.runners.native.architectures.experts import read_experts
from wasmllm.runners.native.architectures.llama import Llama
from wasmllm.runners.native.graph import Value


class Mistral(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    switches = ()

    def windows(self) -> list[int]:
        return [self.config.optional_size("sliding_window")] * self.layers


class Mixtral(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def feed_forward(self, normed: Value, at: str, layer: int) -> Value:
        config, checkpoint = self.config, self.checkpoint
        count, inner = config.size("num_local_experts", 8), config.size("intermediate_size")
        at = checkpoint.root(".gate.weight", f"{at}.block_sparse_moe", f"{at}.mlp")
        router = self.tensor(f"{at}.gate.weight", count, self.hidden)
        experts = read_experts(checkpoint, at, count, self.hidden, inner)
        chosen = config.size("num_experts_per_tok", 2)
        return graph.mixture(normed, router, experts, chosen, self.activation(), self.bits)
