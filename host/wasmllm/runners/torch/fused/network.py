"""Llama and its kin as a few kernels a layer, on the weights of a transformers module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wasmllm.runners.torch.fused.attention import TILE_QUERIES, attend
from wasmllm.runners.torch.fused.batch import Batch
from wasmllm.runners.torch.fused.low_rank import Site
from wasmllm.runners.torch.fused.multiply import Matrix
from wasmllm.runners.torch.fused.rows import Heads, Norm, rotate_and_store
from wasmllm.store.adapter import layer_name

KV = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values: [slots, heads, head size]."""

_NO_WINDOW = 1 << 30


@dataclass(frozen=True, slots=True)
class _Linear:
    matrix: Matrix
    site: Site

    def apply(
        self, inputs: torch.Tensor, out: torch.Tensor, batch: Batch, *, add: bool = False
    ) -> None:
        if self.matrix.gated and batch.shape.rank_blocks:
            terms = out.new_zeros((len(out), len(self.matrix.weights)), dtype=torch.float32)
            self.site.add(inputs, terms, batch)
            self.matrix.apply(inputs, out, before_gate=terms)
        else:
            self.matrix.apply(inputs, out, add=add)
            self.site.add(inputs, out, batch)


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Norm
    projection: _Linear
    head_norms: tuple[Norm, Norm] | None
    window: int
    output: _Linear
    feed_forward_norm: Norm
    up: _Linear
    down: _Linear


class Network:
    """The module stays usable, and the two share every weight."""

    def __init__(self, module: Any, shared_memory: int) -> None:
        config, body = module.config, module.model
        group = config.num_attention_heads // config.num_key_value_heads
        self.heads = Heads(config.num_key_value_heads, group, body.layers[0].self_attn.head_dim)
        self.run_length = TILE_QUERIES // group
        self.adaptable: list[str] = []
        """The names of the layers, in the order of an adapter's table."""
        self._names = {part: layer_name(name) for name, part in module.named_modules()}
        self._shared_memory = shared_memory
        self._embeddings: torch.Tensor = body.embed_tokens.weight
        self._embedding_site = self._site([body.embed_tokens], (config.hidden_size,))
        self._frequencies: torch.Tensor = body.rotary_emb.inv_freq.float()
        self._amplitude: float = body.rotary_emb.attention_scaling
        self._layers = [self._layer(layer, config) for layer in body.layers]
        self._inner_size: int = config.intermediate_size
        self._norm = _norm(body.norm)
        self._head = self._linear(module.lm_head)

    def run(self, batch: Batch, kv: KV, logits: torch.Tensor) -> None:
        """Only launches: nothing here waits for the device, so a graph can record it."""
        heads, rows, new = self.heads, batch.shape.tokens, self._embeddings.new_empty
        stream = self._embeddings.index_select(0, batch.tokens).float()
        self._embedding_site.embed(self._embeddings, stream, batch)
        angles = batch.positions[:, None] * self._frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1) * self._amplitude
        normed, inner = new(stream.shape), new((rows, self._inner_size))
        projected = new((rows, (heads.queries + 2 * heads.shared) * heads.size))
        attended = new((rows, heads.queries * heads.size))
        for layer, cache in zip(self._layers, kv, strict=True):
            layer.attention_norm.apply(stream, normed)
            layer.projection.apply(normed, projected, batch)
            rotate_and_store(projected, rotation, batch.slots, cache, heads, layer.head_norms)
            attend(projected, cache, attended, batch, heads, layer.window)
            layer.output.apply(attended, stream, batch, add=True)
            layer.feed_forward_norm.apply(stream, normed)
            layer.up.apply(normed, inner, batch)
            layer.down.apply(inner, stream, batch, add=True)
        if wanted := batch.shape.wanted:
            self._norm.apply(stream.index_select(0, batch.wanted), normed[:wanted])
            self._head.matrix.apply(normed[:wanted], logits)
            self._head.site.add(normed[:wanted], logits[:wanted], batch, wanted=True)

    def _layer(self, layer: Any, config: Any) -> _Layer:
        attention, feed_forward = layer.self_attn, layer.mlp
        # Qwen's layers each have a window or none, Mistral's share one, and Llama's have none.
        window = getattr(attention, "sliding_window", None)
        if config.model_type == "mistral":
            window = config.sliding_window
        normed = hasattr(attention, "q_norm")
        return _Layer(
            _norm(layer.input_layernorm),
            self._linear(attention.q_proj, attention.k_proj, attention.v_proj),
            (_norm(attention.q_norm), _norm(attention.k_norm)) if normed else None,
            min(window or _NO_WINDOW, _NO_WINDOW),
            self._linear(attention.o_proj),
            _norm(layer.post_attention_layernorm),
            self._linear(feed_forward.gate_proj, feed_forward.up_proj, gated=True),
            self._linear(feed_forward.down_proj),
        )

    def _linear(self, *parts: Any, gated: bool = False) -> _Linear:
        site = self._site(parts, tuple(part.out_features for part in parts))
        return _Linear(Matrix(*_joined(*parts), self._shared_memory, gated), site)

    def _site(self, parts: Sequence[Any], widths: tuple[int, ...]) -> Site:
        site = Site(len(self.adaptable), widths, self.run_length)
        self.adaptable += [self._names[part] for part in parts]
        return site


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _joined(*linears: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Their weights and their biases, end to end. Each is left with a view of its part."""
    if len(linears) == 1:
        return linears[0].weight.contiguous(), linears[0].bias
    weights = torch.cat([linear.weight for linear in linears])
    parts = weights.split_with_sizes([linear.out_features for linear in linears])
    for linear, part in zip(linears, parts, strict=True):
        linear.weight.data = part
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return weights, torch.cat(biases) if biases else None
