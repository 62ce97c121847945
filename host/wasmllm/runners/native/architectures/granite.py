"""Granite, which is Llama with four multipliers, and its mixture of experts.

Every layer's output is to be multiplied before it joins the stream. Here the stream is divided
instead, once, where it starts: only norms read it, and they need just their epsilon to follow.
"""

from wasmllm.runners.native import graph
from wasmllm.runners.native.architectures.experts import read_experts
from wasmllm.runners.native.architectures.llama import Llama
from wasmllm.runners.native.checkpoint import Checkpoint
from wasmllm.runners.native.graph import Value


class Granite(Llama):
    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        super().__init__(checkpoint, bits)
        self._residual = self.config.number("residual_multiplier", 1)
        self.epsilon = self.epsilon / self._residual / self._residual
        self.config.ignore("logits_scaling")  # By a model that has no logits.

    def embedding_scale(self) -> float:
        return self.config.number("embedding_multiplier", 1) / self._residual

    def attention_scale(self) -> float:
        return self.config.number("attention_multiplier", 1)

    def logit_scale(self) -> float:
        return 1 / self.config.number("logits_scaling", 1)


class GraniteMoe(Granite):
    switches = ("attention_bias",)

    def feed_forward(self, normed: Value, at: str, layer: int) -> Value:
        config, checkpoint, at = self.config, self.checkpoint, f"{at}.block_sparse_moe"
        count, inner = config.size("num_local_experts", 8), config.size("intermediate_size")
        name = checkpoint.root(".weight", f"{at}.router.layer", f"{at}.router")
        router = self.tensor(f"{name}.weight", count, self.hidden)
        experts = read_experts(checkpoint, at, count, self.hidden, inner)
        chosen = config.size("num_experts_per_tok", 2)
        return graph.mixture(normed, router, experts, chosen, self.activation(), self.bits)
