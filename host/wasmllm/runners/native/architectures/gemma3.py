"""Gemma 3: norms before and after each half of a layer, and a window in most layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from wasmllm.kernels.interface import Activation
from wasmllm.runners.native import graph
from wasmllm.runners.native.architectures.llama import Llama
from wasmllm.runners.native.checkpoint import Checkpoint
from wasmllm.runners.native.graph import Value
from wasmllm.runners.native.rope import read_layer_rope
from wasmllm.runners.native.weights import Vector


class Gemma3(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }
    switches = ("attention_bias",)
    normalizes_heads = True

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        super().__init__(checkpoint, bits)
        self.causal = not self.config.flag("use_bidirectional_attention")
        if not self.causal and checkpoint.head != "none":
            raise self.config.unknown("use_bidirectional_attention")

    def windows(self) -> list[int]:
        window = self.config.size("sliding_window", 4096)
        period = self.config.size("sliding_window_pattern", 6)
        usual = [(layer + 1) % period != 0 for layer in range(self.layers)]
        return self.config.windows(window if self.causal else window // 2 + 1, usual)

    def angles(self) -> list[Value | None]:
        config, size = self.config, self.head_size
        theta = config.number("rope_theta", 1e6)
        local_theta = config.number("rope_local_base_freq", 1e4)
        far = graph.angles(*read_layer_rope(config, "full_attention", size, theta, scaled=True))
        near = graph.angles(*read_layer_rope(config, "sliding_attention", size, local_theta))
        return [near if window else far for window in self.windows()]

    def attend(
        self, stream: Value, at: str, shape: graph.Attention, angles: Value | None, narrows: bool
    ) -> Value:
        change = super().attend(stream, at, shape, angles, narrows)
        return self.norm(change, f"{at}.post_attention_layernorm")

    def transform(self, stream: Value, at: str, layer: int) -> Value:
        change = self.feed_forward(self.norm(stream, f"{at}.pre_feedforward_layernorm"), at, layer)
        return self.norm(change, f"{at}.post_feedforward_layernorm")

    def activation(self) -> Activation:
        return self.config.activation("hidden_activation", "gelu_pytorch_tanh")

    def embedding_scale(self) -> float:
        return float(self.hidden**0.5)

    def attention_scale(self) -> float:
        return float(self.config.number("query_pre_attn_scalar", 256) ** -0.5)

    def norm_weight(self, name: str, size: int, factor: float = 1) -> Vector:
        return replace(super().norm_weight(name, size, factor), addend=1)


class Gemma3WithVision(Gemma3):
    """The language model of the sizes from 4B up. Neither runner shows them images."""

    roots = ("language_model.model.", "model.language_model.", "language_model.")

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        outer = checkpoint.config
        outer.ignore("vision_config", "mm_tokens_per_image")
        outer.ignore("boi_token_index", "eoi_token_index", "image_token_index")
        tied = outer.flag("tie_word_embeddings", default=True)
        checkpoint.config = outer.nested("text_config")
        outer.check_all_read()
        checkpoint.config.assume({"tie_word_embeddings": tied})
        checkpoint.skip(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
        self.output_layer = (
            checkpoint.root("lm_head.weight", "", "language_model.") + "lm_head.weight"
        )
        super().__init__(checkpoint, bits)
