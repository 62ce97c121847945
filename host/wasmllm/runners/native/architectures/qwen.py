"""Qwen2, Qwen3, and Qwen3's mixture of experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from wasmllm.runners.native import graph
from wasmllm.runners.native.architectures.experts import read_experts
from wasmllm.runners.native.architectures.llama import Llama
from wasmllm.runners.native.graph import Value

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


class _Qwen(Llama):
    def window(self) -> int:
        self.config.ignore("sliding_window", "max_window_layers")
        slides = self.config.flag("use_sliding_window")
        return self.config.optional_size("sliding_window") if slides else 0

    def windows(self) -> list[int]:
        first, window = self.config.get("max_window_layers", 28), self.window()
        if not isinstance(first, int):
            raise self.config.unknown("max_window_layers")
        return self.config.windows(window, [layer >= first for layer in range(self.layers)])


class Qwen2(_Qwen):
    defaults = _DEFAULTS
    switches = ()

    def project(self, normed: Value, at: str, bias: bool = False) -> Value:
        return super().project(normed, at, bias=True)


class Qwen3(_Qwen):
    defaults: ClassVar[Mapping[str, Any]] = {**_DEFAULTS, "head_dim": 128}
    switches = ("attention_bias",)
    normalizes_heads = True


class Qwen3Moe(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {**_DEFAULTS, "num_key_value_heads": 4}

    def windows(self) -> list[int]:
        return [self.window()] * self.layers

    def feed_forward(self, normed: Value, at: str, layer: int) -> Value:
        config = self.config
        config.ignore("intermediate_size")  # Unless some layer is dense.
        count = config.size("num_local_experts", config.size("num_experts", 128))
        inner = config.size("moe_intermediate_size", 768)
        chosen, among_chosen = config.size("num_experts_per_tok", 8), config.flag("norm_topk_prob")
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list):
            raise config.unknown("mlp_only_layers")
        if (layer + 1) % config.size("decoder_sparse_step", 1) or layer in dense:
            return super().feed_forward(normed, at, layer)
        router = self.tensor(f"{at}.mlp.gate.weight", count, self.hidden)
        experts = read_experts(self.checkpoint, f"{at}.mlp", count, self.hidden, inner)
        return graph.mixture(
            normed, router, experts, chosen, self.activation(), self.bits, among_chosen=among_chosen
        )
