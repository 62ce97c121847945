"""One way to call any transformers generator on a batch of steps."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils

from wasmllm.runners.protocol import Step
from wasmllm.runners.torch.adapters import TorchAdapters

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What the argument is called depends on the architecture and the version."""

_RELATIVE_POSITIONS = ("bloom", "mpt", "t5", "mt5", "umt5", "longt5")
_POSITIONS_FROM_CACHE = ("llama4", "llama4_text")
_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Decoder:
    """A decoder-only model. A batch is aligned on the right, where the new tokens are."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.adapters = TorchAdapters(module)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self._arguments = inspect.signature(module.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        kind = module.config.model_type
        self.tolerates_padding = kind in _RELATIVE_POSITIONS or (
            "position_ids" in self._arguments and kind not in _POSITIONS_FROM_CACHE
        )
        """False if it counts positions from the left edge of the batch."""
        with torch.inference_mode():
            logits, cache = self._run_one_token()
        layers = cache.layers if isinstance(cache, cache_utils.Cache) else []
        filled = [layer for layer in layers if getattr(layer, "keys", None) is not None]
        self.vocabulary_size: int = logits.shape[-1]
        self.layers = len(layers)
        self.values_per_token = sum(layer.keys.numel() + layer.values.numel() for layer in filled)
        self.only_attention = (
            bool(filled)
            and type(cache) is cache_utils.DynamicCache
            and all(type(layer) in _ATTENTION_LAYERS for layer in layers)
        )
        """Whether all that the model remembers is keys and values for each token."""
        memory = getattr(torch.get_device_module(self.device), "mem_get_info", None)
        self.free_memory: int | None = memory(self.device)[0] if memory else None

    def run(self, steps: Sequence[Step], cache: Any) -> tuple[torch.Tensor, Any]:
        """The logits of at least the wanted last tokens of each step, and the cache after them."""
        with self.adapters.applying([step.adapter for step in steps]):
            return self._run(steps, cache)

    def _run(self, steps: Sequence[Step], cache: Any) -> tuple[torch.Tensor, Any]:
        arguments = {**self._inputs(steps), "use_cache": True}
        if "position_ids" in self._arguments:
            columns = max(len(step.tokens) for step in steps)
            positions = self._ends(steps) + torch.arange(-columns, 0, device=self.device)
            arguments["position_ids"] = positions.clamp(min=0)
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = max(1, *(step.logits for step in steps))
        return self._call(arguments, cache)

    def _inputs(self, steps: Sequence[Step]) -> dict[str, Any]:
        return {"input_ids": self._token_ids(steps), "attention_mask": self._mask(steps)}

    def _call(self, arguments: dict[str, Any], cache: Any) -> tuple[torch.Tensor, Any]:
        if self._cache_name is None:
            return self.module(**arguments).logits, None
        output = self.module(**arguments, **{self._cache_name: cache})
        return output.logits, output.get(self._cache_name)

    def _run_one_token(self) -> tuple[torch.Tensor, Any]:
        return self.run([Step(0, [0], 0, (), 1)], None)

    def _token_ids(self, steps: Sequence[Step]) -> torch.Tensor:
        columns = max(len(step.tokens) for step in steps)
        rows = [[0] * (columns - len(step.tokens)) + list(step.tokens) for step in steps]
        return torch.tensor(rows, device=self.device)

    def _mask(self, steps: Sequence[Step]) -> torch.Tensor | None:
        if not self.tolerates_padding:
            return None
        width = max(map(end_of, steps))
        return (self._ends(steps) + torch.arange(-width, 0, device=self.device) >= 0).long()

    def _ends(self, steps: Sequence[Step]) -> torch.Tensor:
        return torch.tensor([[end_of(step)] for step in steps], device=self.device)


def end_of(step: Step) -> int:
    return step.start + len(step.tokens)


def wanted_rows(logits: torch.Tensor, step: Step) -> torch.Tensor:
    """From one step's [tokens, vocabulary]."""
    return logits[len(logits) - step.logits :].float()
