"""The native runner: the Llama family and BERT on quantised C kernels, without torch."""

import functools
from pathlib import Path
from typing import Literal

from wasmllm.errors import ModelError
from wasmllm.kernels.library import Kernels, load_library
from wasmllm.runners.native import bert, llama
from wasmllm.runners.native.checkpoint import Checkpoint, Uncovered
from wasmllm.runners.native.packed import PackedWeights, open_packed, packed_path
from wasmllm.runners.native.plan import Plan
from wasmllm.runners.native.runners import NativeEncoder, NativeGenerator
from wasmllm.runners.native.weights import Measured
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


def load_generator(
    directory: ModelDirectory,
    quantize: Quantize,
    kv_cache_dtype: Literal["float16", "int8"],
    threads: int,
) -> NativeGenerator:
    return NativeGenerator(*_open(directory, quantize, threads), _BITS[kv_cache_dtype])


def load_encoder(directory: ModelDirectory, quantize: Quantize, threads: int) -> NativeEncoder:
    return NativeEncoder(*_open(directory, quantize, threads))


def packed_file(directory: ModelDirectory, quantize: Quantize) -> Path:
    """Where the model's packed weights are, once it has been loaded."""
    return packed_path(directory, _describe(directory, quantize).weights, quantize)


def damaged(directory: ModelDirectory, quantize: Quantize, threads: int) -> str | None:
    """The name of the first tensor whose packed bytes are not what packing it afresh gives."""
    _, packed, kernels = _open(directory, quantize, threads)
    weight = packed.first_damaged(kernels, _measure(directory, quantize, kernels))
    if weight is None:
        return None
    return " or ".join(name for name, tensor in directory.tensors.items() if tensor in weight.parts)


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
    from wasmllm.runners.native.calibration import measure_inputs  # It imports tokenizers.

    return measure_inputs(directory, _describe(directory, "int8"), kernels)


def _describe(directory: ModelDirectory, quantize: Quantize) -> Plan:
    checkpoint = Checkpoint(directory)
    if directory.model_type in llama.FAMILY and directory.kind == "generator":
        result = llama.describe(checkpoint, directory.model_type, _BITS[quantize])
    elif directory.model_type == "bert" and directory.kind != "generator":
        result = bert.describe(checkpoint, directory.kind == "reranker", _BITS[quantize])
    else:
        raise Uncovered(f"there is no native {directory.kind} of type `{directory.model_type}`")
    checkpoint.check_all_read()
    return Plan(result)
