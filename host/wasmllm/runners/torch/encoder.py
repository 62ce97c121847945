"""Encoders and cross-encoders through transformers."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wasmllm.runners.protocol import EncoderInput
from wasmllm.runners.torch.adapters import TorchAdapters
from wasmllm.store.directory import Head

FREE_PADDING_TOKENS = 64
"""So much padding costs less than another pass over the weights."""


class TorchEncoder:
    def __init__(self, module: Any, head: Head) -> None:
        module.config.use_cache = False
        self.adapters = TorchAdapters(module)
        self._module = module
        self._head = head
        trims = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._settings = {"logits_to_keep": 1} if head == "next token" and trims else {}
        self._padding: int | None = getattr(module.config, "pad_token_id", None)
        self._has_types = (getattr(module.config, "type_vocab_size", None) or 0) > 1

    @torch.inference_mode()
    def forward(self, inputs: Sequence[EncoderInput]) -> list[NDArray[np.float32]]:
        results = {}
        for group in self._groups([len(input.tokens) for input in inputs]):
            batch = [inputs[index] for index in group]
            arguments = {
                "input_ids": self._padded([input.tokens for input in batch], self._padding or 0),
                "attention_mask": self._padded([[1] * len(input.tokens) for input in batch], 0),
            }
            if self._has_types:
                arguments["token_type_ids"] = self._padded([x.token_types for x in batch], 0)
            with self.adapters.applying([input.adapter for input in batch]):
                output = self._module(**arguments, **self._settings)
            values = output.last_hidden_state if self._head == "none" else output.logits
            if self._head == "next token":
                values = values[:, -1]
            for index, row in zip(group, values.float().cpu().numpy(), strict=True):
                results[index] = row[: len(inputs[index].tokens)] if self._head == "none" else row
        return [results[index] for index in range(len(inputs))]

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """Indexes of inputs of about one length, longest first."""
        # A decoder that scores finds a text's last token by looking for the padding token.
        alone = self._head == "next token" or (self._head == "labels" and self._padding is None)
        group: list[int] = []
        padding = 0
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            padding += lengths[group[0]] - lengths[index] if group else 0
            if group and (alone or padding > FREE_PADDING_TOKENS):
                yield group
                group, padding = [], 0
            group.append(index)
        if group:
            yield group

    def _padded(self, rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
        filled = [[*row, *[value] * (len(rows[0]) - len(row))] for row in rows]
        return torch.tensor(filled, device=self._module.device)
