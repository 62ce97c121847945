"""Adapters on a transformers module: a hook adds each batch row's own term to a layer's output."""

import contextlib
import copy
import functools
import itertools
import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from wasmllm.store.adapter import Adapter, layer_name


@dataclass(frozen=True)
class _Loaded:
    adapter: Adapter
    factors: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
    """For each layer: down [expert, inputs, rank], and up [expert, rank, outputs]."""
    modules: frozenset[str]


class TorchAdapters:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._loaded: dict[str, _Loaded] = {}
        self._hooked: set[str] = set()
        self._runs: list[tuple[slice, _Loaded]] = []
        self._rows = 0

    def size(self, adapter: Adapter) -> int:
        values = 0
        for name, layer in adapter.layers.items():
            if not _is_known(name, self._modules.get(_module_of(name)), layer.embeds):
                raise adapter.misfit(name, "which transformers runs in a way of its own")
            values += layer.count * layer.rank * sum(layer.shape)
        return int(values * self._module.dtype.itemsize)

    def load(self, adapter: Adapter) -> None:
        free, factors = self._allocate(self.size(adapter)), {}
        for name, layer in adapter.layers.items():
            halves = []
            for half in layer.read():
                halves.append(free[: half.size].view(half.shape).copy_(torch.from_numpy(half)).mT)
                free = free[half.size :]
            factors[name] = halves[0], halves[1]
        modules = frozenset(map(_module_of, factors))
        self._loaded[adapter.version] = _Loaded(adapter, factors, modules)

    def drop(self, version: str) -> None:
        self._loaded.pop(version, None)

    @contextlib.contextmanager
    def applying(self, versions: Sequence[str | None]) -> Iterator[None]:
        """For the calls of the module within it, whose batch has a row for each of these."""
        runs, start = [], 0
        for version, rows in itertools.groupby(versions):
            stop = start + len(list(rows))
            if version is not None:
                runs.append((slice(start, stop), self._loaded[version]))
                for name in self._loaded[version].modules - self._hooked:
                    self._modules[name].register_forward_hook(functools.partial(self._hook, name))
                    self._hooked.add(name)
            start = stop
        outer, self._runs, self._rows = (self._runs, self._rows), runs, len(versions)
        try:
            yield
        finally:
            self._runs, self._rows = outer

    @functools.cached_property
    def _modules(self) -> dict[str, Any]:
        return {layer_name(name): module for name, module in self._module.named_modules()}

    def _allocate(self, size: int) -> torch.Tensor:
        dtype, device = self._module.dtype, self._module.device
        if device.type != "cpu":
            return torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
        # A mapping of its own, so that dropping it gives the memory back to the system.
        memory = mmap.mmap(-1, max(size, 8), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        return torch.frombuffer(memory, dtype=dtype)

    def _hook(self, name: str, module: Any, arguments: Any, output: Any) -> None:
        for rows, loaded in self._runs:
            if name not in loaded.modules:
                continue
            # Some layers get their rows and tokens as one dimension.
            stride = len(arguments[0]) // self._rows
            own = slice(rows.start * stride, rows.stop * stride)
            if name.endswith(".experts"):
                output[own] = _consult(module, name, loaded, *(each[own] for each in arguments))
                continue
            inputs, (down, up) = arguments[0][own], (half[0] for half in loaded.factors[name])
            if isinstance(module, torch.nn.Embedding):
                output[own] += down[inputs] @ up * getattr(module, "embed_scale", 1)
            elif isinstance(output, torch.Tensor):
                output[own] += inputs.to(down.dtype) @ down @ up
            else:  # A router, which goes on to choose.
                changed = copy.copy(module)
                changed._parameters = module._parameters | {"weight": module.weight + (down @ up).T}
                for whole, part in zip(output, changed.forward(inputs), strict=True):
                    whole[own] = part


def _module_of(layer: str) -> str:
    """One module holds all of a layer's experts."""
    return "".join(layer.partition(".experts")[:2])


def _is_known(name: str, module: Any, embeds: bool) -> bool:
    if ".experts." in name:
        usual = {"has_gate": True, "is_concatenated": True, "has_bias": False}
        usual |= {"is_transposed": False, "has_post_expert_norm": False}
        has_layout = all(getattr(module, key, value) == value for key, value in usual.items())
        return has_layout and hasattr(module, "_apply_gate")
    if name.endswith(".router"):
        return hasattr(module, "weight")
    return isinstance(module, torch.nn.Embedding if embeds else (torch.nn.Linear, Conv1D))


def _consult(
    module: Any,
    name: str,
    loaded: _Loaded,
    inputs: torch.Tensor,
    choices: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    """The experts again, since their terms lie before and after an activation that has no hook."""

    def multiply(x: torch.Tensor, weight: torch.Tensor, expert: int, part: str) -> torch.Tensor:
        layer, index, first = loaded.adapter.of_expert(name, expert, part)
        if layer not in loaded.factors:
            return x @ weight.T
        down, up = loaded.factors[layer]
        return x @ weight.T + x @ down[index] @ up[index, :, first : first + len(weight)]

    result = torch.zeros_like(inputs)
    for expert in choices.flatten().bincount().nonzero().flatten().tolist():
        tokens, ranks = torch.where(choices == expert)
        halves = zip(module.gate_up_proj[expert].chunk(2), ("gate", "up"), strict=True)
        both = [multiply(inputs[tokens], weight, expert, part) for weight, part in halves]
        inner = module._apply_gate(torch.cat(both, dim=1))
        answers = multiply(inner, module.down_proj[expert], expert, "down")
        result.index_add_(0, tokens, (answers * shares[tokens, ranks, None]).to(result.dtype))
    return result
