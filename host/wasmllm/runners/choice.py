"""What `auto` means: which runner, precision and device a model gets."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wasmllm.config.models import Precision
from wasmllm.errors import ModelError
from wasmllm.kernels.library import instruction_set
from wasmllm.runners import native
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.files import REFETCH

_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
"""NVIDIA's, AMD's and WSL's. Without one, there is no need to spend seconds importing torch."""


@dataclass(frozen=True, slots=True)
class NativeChoice:
    quantize: Literal["int8", "int4"]
    kv_cache_dtype: Literal["float16", "int8"] | None
    """None for an encoder."""
    kept: tuple[str, ...] = ()
    """A GGUF file's types that are not quantised again."""

    def __str__(self) -> str:
        cache = f", {self.kv_cache_dtype} KV" if self.kv_cache_dtype else ""
        kept = f", {' and '.join(self.kept)} as stored" if self.kept else ""
        return f"native {self.quantize} on cpu ({instruction_set()}){cache}{kept}"


@dataclass(frozen=True, slots=True)
class TorchChoice:
    dtype: str
    device: str
    kv_cache_dtype: Literal["float16"] | None = None
    """None keeps KV in `dtype`."""
    why_not_native: str | None = None
    """Only where the settings alone would have allowed the native runner."""
    lacks_kernels: bool = False

    def __str__(self) -> str:
        cache = f", {self.kv_cache_dtype} KV" if self.kv_cache_dtype else ""
        return f"transformers {self.dtype} on {self.device}{cache}"


Choice = NativeChoice | TorchChoice


def may_have_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return not hidden and any(Path(file).exists() for file in _GPU_DEVICE_FILES)


def torch_sees_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


@functools.cache
def a_worker_would_see_gpu() -> bool:
    """For the host, which must not import torch."""
    script = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return not subprocess.run([sys.executable, "-P", "-c", script], capture_output=True).returncode


def choose(
    directory: ModelDirectory, precision: Precision, sees_gpu: Callable[[], bool] = torch_sees_gpu
) -> Choice:
    """Raises `ModelError` for explicit settings that cannot be honoured."""
    if isinstance(method := directory.config.get("quantization_config"), dict):
        raise ModelError(
            f"{directory.path} is already quantised ({method.get('quant_method', 'by another')} "
            "format); use the original floating-point model, which wasmllm quantises itself"
        )
    generates = directory.kind == "generator"
    kv_cache_dtype = precision.kv_cache_dtype if generates else "auto"
    demand = _native_demand(precision, kv_cache_dtype)
    device = _device(precision.device, sees_gpu, on_cpu=demand is not None)
    setting = _obstacle(precision, device)
    obstacle = setting or native.uncovered(directory)
    if directory.gguf and (misfit := native.misfit(directory)):
        # transformers would first allocate whatever the metadata claims.
        raise ModelError(f"{directory.path} is damaged: {misfit}; {REFETCH}")
    if obstacle and demand:
        raise ModelError(
            f"{demand} needs the native runner, but {obstacle}; remove one of these settings "
            f"for {directory.path}"
        )
    half_kv: Literal["float16"] | None = "float16" if kv_cache_dtype == "float16" else None
    if obstacle:
        dtype = _dtype(directory, precision, device)
        return TorchChoice(dtype, device, half_kv, None if setting else obstacle)
    if reason := native.unavailable():
        return TorchChoice("float32", device, half_kv, reason, lacks_kernels=True)
    quantize: native.Quantize = "int4" if precision.quantize == "int4" else "int8"
    return NativeChoice(
        quantize,
        ("int8" if kv_cache_dtype == "int8" else "float16") if generates else None,
        native.kept_types(directory, quantize) if directory.gguf else (),
    )


def _native_demand(precision: Precision, kv_cache_dtype: str) -> str | None:
    if precision.quantize in ("int8", "int4"):
        return f'`quantize = "{precision.quantize}"`'
    return '`kv_cache_dtype = "int8"`' if kv_cache_dtype == "int8" else None


def _obstacle(precision: Precision, device: str) -> str | None:
    """The setting, if any, that rules the native runner out."""
    if device != "cpu":
        return f'`device = "{device}"` is not the CPU'
    if precision.quantize == "none":
        return '`quantize = "none"` turns it off'
    if precision.dtype != "auto" and precision.quantize == "auto":
        return f'`dtype = "{precision.dtype}"` turns automatic quantisation off'
    if precision.dtype not in ("auto", "float32"):
        return f'it computes in float32, not `dtype = "{precision.dtype}"`'
    return None


def _device(name: str, sees_gpu: Callable[[], bool], *, on_cpu: bool) -> str:
    if name in ("cpu", "cpu:0"):
        return "cpu"
    if name != "auto":
        return name
    return "cuda" if not on_cpu and may_have_gpu() and sees_gpu() else "cpu"


def _dtype(directory: ModelDirectory, precision: Precision, device: str) -> str:
    if precision.dtype != "auto":
        return precision.dtype
    if device == "cpu" or directory.kind != "generator":
        return "float32"
    # The tensors tell the truth; `torch_dtype` in a config often outlives a conversion.
    stored = [tensor.dtype for tensor in directory.tensors.values() if len(tensor.shape) > 1]
    commonest = max(set(stored), key=stored.count, default="F32")
    # A quantised GGUF file does not tell what it was made from, and some models overflow float16.
    other = "bfloat16" if directory.gguf and commonest != "F32" else "float32"
    return {"BF16": "bfloat16", "F16": "float16"}.get(commonest, other)
