"""From a GGUF file's metadata and tensors to transformers' config and names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from wasmllm.errors import ModelError
from wasmllm.store.files import REFETCH
from wasmllm.store.gguf.architectures import (
    ARCHITECTURES,
    POOLING,
    Config,
    Layout,
    Tensors,
    layer_count,
    misshapen,
    row_count,
)
from wasmllm.store.gguf.header import Metadata, shown
from wasmllm.store.gguf.tensors import GgufTensor, JoinedExperts
from wasmllm.store.weights import StoredTensor

MAX_EXPERT_TENSORS = 1 << 18

_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.+)\.(weight|bias)")


@dataclass(frozen=True, slots=True)
class Projection:
    weight: GgufTensor
    bias: GgufTensor | None


@dataclass(frozen=True, slots=True)
class Translation:
    config: Config
    tensors: dict[str, StoredTensor]
    pooling: str | None
    """How an embedder pools its tokens."""
    projections: tuple[Projection, ...]
    """What follows the pooling."""


def translate(metadata: Metadata, tensors: Tensors) -> Translation:
    architecture = metadata.text("general.architecture")
    if (kind := metadata.text("general.type", "model")) != "model":
        raise ModelError(
            f"{metadata.file} is no model, but of the type {shown(kind)}; name a model"
        )
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"{metadata.file} is of the architecture {shown(architecture)}, and wasmllm reads "
            f"{', '.join(ARCHITECTURES)} from GGUF; use the model's safetensors"
        )
    tensors = dict(tensors)
    layout = ARCHITECTURES[architecture](metadata, tensors)
    pooling = POOLING.get(metadata.count("{arch}.pooling_type", 0))
    reranks = pooling == "rank" or "cls.output.weight" in tensors
    if reranks and not (layout.score and all(f"{n}.weight" in tensors for n in layout.score)):
        raise ModelError(
            f"{metadata.file} is a reranker without the layers that give its score, or of a kind "
            "that wasmllm does not read from GGUF; use the model's safetensors"
        )
    if metadata.flag("{arch}.attention.causal", not layout.encodes) == layout.encodes:
        raise metadata.wrong("{arch}.attention.causal", str(not layout.encodes).lower())
    sizes = _sizes(metadata, tensors).items()
    config = {layout.keys.get(key, key): size for key, size in sizes} | layout.config
    projections: tuple[Projection, ...] = ()
    if reranks:
        head, pooling = "ForSequenceClassification", None
        tensors.pop("output.weight", None)
        config["num_labels"] = row_count(tensors["cls.output.weight"])
    elif pooling or layout.encodes:
        head, pooling = "Model", pooling or "mean"
        tensors = {name: t for name, t in tensors.items() if not re.match(r"cls\.|output\.", name)}
        projections = tuple(_projections(tensors, metadata.size("{arch}.embedding_length")))
    else:
        head = "ForCausalLM"
    config["architectures"] = [layout.family + head]
    renamed = _rename(metadata, tensors, layout, config)
    if head == "Model":
        renamed = {name.removeprefix(layout.root): tensor for name, tensor in renamed.items()}
    return Translation(config, renamed, pooling, projections)


def _projections(tensors: Tensors, width: int) -> Iterator[Projection]:
    """Takes sentence-transformers' Dense modules out of `tensors`."""
    for name in ("dense_2", "dense_3"):
        if weight := tensors.pop(f"{name}.weight", None):
            bias = tensors.pop(f"{name}.bias", None)
            if weight.shape[1:] != (width,):
                raise misshapen(f"{name}.weight", weight)
            if bias and bias.shape != weight.shape[:1]:
                raise misshapen(f"{name}.bias", bias)
            width = weight.shape[0]
            yield Projection(weight, bias)


def _rename(
    metadata: Metadata, tensors: Tensors, layout: Layout, config: Config
) -> dict[str, StoredTensor]:
    renamed: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        match = _NAME.fullmatch(name)
        layer, part, suffix = match.groups() if match else (None, "", "")
        if (target := (layout.layer if layer else layout.outer).get(part)) is None:
            raise ModelError(
                f"{metadata.file} has the tensor {shown(name)}, which wasmllm does not know in a "
                f"{layout.family} model; use the model's safetensors"
            )
        target = f"{layout.layer_prefix}.{layer}.{target}" if layer else target
        target += f".{suffix}"
        if part.endswith("_norm"):
            tensor = replace(tensor, added=layout.added_to_norms)
        if layout.pairs_rows and part in ("attn_q", "attn_k"):
            if config["head_dim"] % 2 or tensor.shape[0] % config["head_dim"]:
                raise misshapen(name, tensor)
            tensor = replace(tensor, paired_head=config["head_dim"])
        if part.endswith("_exps") and len(tensor.shape) != 3:
            raise misshapen(name, tensor)
        if "{}" in target:
            experts, height, _ = tensor.shape
            if len(renamed) + experts > MAX_EXPERT_TENSORS:
                raise misshapen(name, tensor)
            for n in range(experts):
                renamed[target.format(n)] = tensor.rows(n * height, (n + 1) * height)
        elif target in renamed:
            renamed[target] = _join(name, tensors)
        elif name in ("cls.output.weight", "token_types.weight"):
            renamed[target] = replace(tensor, shape=(row_count(tensor), tensor.shape[-1]))
        else:
            renamed[target] = tensor
    return renamed


def _join(name: str, tensors: Tensors) -> JoinedExperts:
    gate, up = (tensors.get(re.sub("gate|up", half, name)) for half in ("gate", "up"))
    if gate is None or up is None or gate is up or gate.shape != up.shape or len(up.shape) != 3:
        raise misshapen(name, tensors[name])
    experts, height, width = gate.shape
    return JoinedExperts(gate.file, gate.dtype, (experts, 2 * height, width), 0, (gate, up))


def _sizes(metadata: Metadata, tensors: Tensors) -> Config:
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.file} has no `token_embd.weight`; {REFETCH}")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": metadata.size("{arch}.embedding_length"),
        "intermediate_size": metadata.size("{arch}.feed_forward_length"),
        "num_hidden_layers": layer_count(metadata),
        "num_attention_heads": metadata.size("{arch}.attention.head_count"),
        "max_position_embeddings": metadata.size("{arch}.context_length"),
    }
