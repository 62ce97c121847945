"""Encoder-decoders such as T5: the source is encoded once, and the decoder uses the pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import cache_utils, modeling_outputs

from wasmllm.runners.protocol import SourceText, Step
from wasmllm.runners.torch.decoder import Decoder


@dataclass(frozen=True, slots=True)
class _Encoded:
    states: torch.Tensor
    """[source tokens, hidden]"""
    keys: list[torch.Tensor]
    """Of each layer's cross-attention: [source tokens, heads, head size]."""
    values: list[torch.Tensor]


class EncoderDecoder(Decoder):
    def _run(self, steps: Sequence[Step], cache: Any) -> tuple[torch.Tensor, Any]:
        sources = list(map(self._encoded, steps))
        cross = cache_utils.DynamicCache()
        for layer in range(len(sources[0].keys)):
            keys = pad_sequence([source.keys[layer] for source in sources], batch_first=True)
            values = pad_sequence([source.values[layer] for source in sources], batch_first=True)
            cross.update(keys.transpose(1, 2), values.transpose(1, 2), layer)
        states = pad_sequence([source.states for source in sources], batch_first=True)
        lengths = torch.tensor([[len(source.states)] for source in sources], device=self.device)
        arguments = {
            "encoder_outputs": modeling_outputs.BaseModelOutput(states),
            "attention_mask": (torch.arange(states.shape[1], device=self.device) < lengths).long(),
            "decoder_input_ids": self._token_ids(steps),
            "decoder_attention_mask": self._mask(steps),
            "use_cache": True,
        }
        return self._call(arguments, cache_utils.EncoderDecoderCache(cache, cross))

    def _encoded(self, step: Step) -> _Encoded:
        source = step.attachment
        assert isinstance(source, SourceText)
        if source.encoded is None:
            with self.adapters.applying([step.adapter]):
                states, _, cache = self._encode(source.tokens)
            layers = cache.cross_attention_cache.layers
            source.encoded = _Encoded(
                states[0],
                [layer.keys[0].transpose(0, 1) for layer in layers],
                [layer.values[0].transpose(0, 1) for layer in layers],
            )
        encoded: _Encoded = source.encoded
        return encoded

    def _encode(self, tokens: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Decoding any one token makes the model compute its cross-attention KV."""
        ids = torch.tensor([tokens], device=self.device)
        encoded = self.module.get_encoder()(input_ids=ids)
        arguments = {"encoder_outputs": encoded, "decoder_input_ids": ids[:, :1], "use_cache": True}
        return encoded.last_hidden_state, *self._call(arguments, None)

    def _run_one_token(self) -> tuple[torch.Tensor, Any]:
        _, logits, cache = self._encode([0])
        return logits, cache.self_attention_cache
