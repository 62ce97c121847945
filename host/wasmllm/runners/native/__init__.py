"""The native runner: the common architectures on quantised C kernels, without torch."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from wasmllm.errors import ModelError
from wasmllm.kernels.library import Kernels, load_library
from wasmllm.runners.native import architectures
from wasmllm.runners.native.checkpoint import Misfit, Uncovered
from wasmllm.runners.native.packed import PackedWeights, open_packed, packed_path
from wasmllm.runners.native.placement import Placement
from wasmllm.runners.native.plan import Plan
from wasmllm.runners.native.runners import NativeEncoder, NativeGenerator
from wasmllm.runners.native.weights import Matrix, Measured
from wasmllm.store.adapter import Adapter
from wasmllm.store.directory import ModelDirectory

Quantize = Literal["int8", "int4"]
_BITS = {"int4": 4, "int8": 8, "float16": 16}


def unavailable() -> str | None:
    """Why the kernels cannot be used at all, with the remedy."""
    try:
        load_library()
    except ModelError as error:
        return str(error)
    return None


def uncovered(directory: ModelDirectory) -> str | None:
    """What in this model's config or tensors the native runner does not know."""
    try:
        _describe(directory, "int8")
    except Uncovered as error:
        return str(error)
    return None


def misfit(directory: ModelDirectory) -> str | None:
    """A tensor that is missing, or has another shape than the config says."""
    try:
        _describe(directory, "int8")
    except Uncovered as error:
        return str(error) if isinstance(error, Misfit) else None
    return None


def kept_types(directory: ModelDirectory, quantize: Quantize) -> tuple[str, ...]:
    """The file's own quantised types, as far as they are multiplied as they are."""
    matrices = (w for w in _describe(directory, quantize).weights if isinstance(w, Matrix))
    return tuple(sorted({part.tensor.dtype for matrix in matrices for part in matrix.kept}))


def adapter_check(directory: ModelDirectory) -> Callable[[Adapter], object]:
    """It raises `ModelError` for an adapter that the native runner cannot apply to this model."""
    return Placement(directory, _describe(directory, "int8"))


def load_generator(
    directory: ModelDirectory,
    quantize: Quantize,
    kv_cache_dtype: Literal["float16", "int8"],
    threads: int,
) -> NativeGenerator:
    return NativeGenerator(directory, *_open(directory, quantize, threads), _BITS[kv_cache_dtype])


def load_encoder(directory: ModelDirectory, quantize: Quantize, threads: int) -> NativeEncoder:
    padding = directory.config.get("pad_token_id") if directory.head == "labels" else None
    return NativeEncoder(directory, *_open(directory, quantize, threads), padding)


def packed_file(directory: ModelDirectory, quantize: Quantize) -> Path:
    """Where the model's packed weights are, once it has been loaded."""
    return packed_path(directory, _describe(directory, quantize).weights, quantize)


def damaged(directory: ModelDirectory, quantize: Quantize, threads: int) -> str | None:
    """The name of the first tensor whose packed bytes are not what packing it afresh gives."""
    _, packed, kernels = _open(directory, quantize, threads)
    weight = packed.first_damaged(kernels, _measure(directory, quantize, kernels))
    if weight is None:
        return None
    tensors = directory.tensors.items()
    return " or ".join(name for name, tensor in tensors if any(map(tensor.holds, weight.parts)))


def _open(
    directory: ModelDirectory, quantize: Quantize, threads: int
) -> tuple[Plan, PackedWeights, Kernels]:
    plan = _describe(directory, quantize)
    kernels = Kernels(threads)
    measure = functools.partial(_measure, directory, quantize, kernels)
    return plan, open_packed(directory, plan.weights, quantize, kernels, measure), kernels


def _measure(directory: ModelDirectory, quantize: Quantize, kernels: Kernels) -> Measured:
    if (directory.kind, quantize) == ("generator", "int8"):
        return {}  # It loses little as it is, and would take twice as long to pack.
    matrices = (w for w in _describe(directory, quantize).weights if isinstance(w, Matrix))
    if all(matrix.kept for matrix in matrices):
        return {}
    from wasmllm.runners.native.calibration import measure_inputs  # It imports tokenizers.

    return measure_inputs(directory, _describe(directory, "int8"), kernels)


def _describe(directory: ModelDirectory, quantize: Quantize) -> Plan:
    return Plan(architectures.describe(directory, _BITS[quantize]))
