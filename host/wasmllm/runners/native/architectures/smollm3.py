"""SmolLM3, some of whose layers know no positions."""

from collections.abc import Mapping
from typing import Any, ClassVar

from wasmllm.runners.native.architectures.llama import Llama
from wasmllm.runners.native.graph import Value


class SmolLM3(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def angles(self) -> list[Value | None]:
        pairs = zip(super().angles(), self._rotates(), strict=True)
        return [angles if rotates else None for angles, rotates in pairs]

    def windows(self) -> list[int]:
        config = self.config
        config.ignore("sliding_window", "max_window_layers")
        window = config.optional_size("sliding_window") if config.flag("use_sliding_window") else 0
        return config.windows(window, [not rotates for rotates in self._rotates()])

    def _rotates(self) -> list[bool]:
        """Despite its name, `no_rope_layers` has a 1 for each layer that does."""
        interval = self.config.size("no_rope_layer_interval", 4)
        usual = [(layer + 1) % interval != 0 for layer in range(self.layers)]
        return list(map(bool, self.config.each("no_rope_layers", (0, 1), usual)))
