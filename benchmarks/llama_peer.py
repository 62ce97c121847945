"""llama.cpp as a peer. Only `llama_decode` is timed: it pays for no sampling, HTTP or guest."""

import ctypes
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from benchmarks.gguf_file import write_gguf
from benchmarks.harness import seconds
from benchmarks.inputs import model_path
from wasmllm.machine import cache_directory
from wasmllm.store.directory import read_directory

_MAX_BATCH = 2560


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _discard(level: int, text: bytes, data: object) -> None:
    """llama.cpp logs a line for every tensor."""


def system_info() -> str:
    """The version, and the instructions that it was compiled for."""
    features = llama_cpp.llama_print_system_info().decode().removeprefix("CPU : ").split("|")
    enabled = " ".join(feature.split()[0] for feature in features if feature.strip())
    return f"llama-cpp-python {llama_cpp.__version__} ({enabled})"


@functools.cache
def load_model(name: str, quantization: str) -> Any:
    llama_cpp.llama_log_set(_discard, None)
    llama_cpp.llama_backend_init()
    file = quantized_file(model_path(name), quantization)
    model = llama_cpp.llama_model_load_from_file(
        bytes(file), llama_cpp.llama_model_default_params()
    )
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {file}")
    return model


class Llama:
    """One context. The two flags choose among its code paths, whose speed depends on the work."""

    def __init__(
        self,
        model: Any,
        threads: int,
        *,
        streams: int = 1,
        length: int = _MAX_BATCH,
        flash_attention: bool = True,
        unified_cache: bool = False,
        cache_type: str = "F16",
    ) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = streams * length, streams, _MAX_BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.kv_unified = int(flash_attention), unified_cache
        settings.type_k = settings.type_v = gguf.GGMLQuantizationType[cache_type]
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(_MAX_BATCH, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def prefill(self, tokens: Sequence[int], streams: int = 1, every_logit: bool = False) -> float:
        """Start each stream afresh with these tokens; the seconds that it took."""
        self._forget(0)
        last = len(tokens) - 1
        return self._decode(
            [
                (stream, position, token, every_logit or position == last)
                for stream in range(streams)
                for position, token in enumerate(tokens)
            ]
        )

    def decode(self, tokens: Sequence[int], start: int, streams: int = 1) -> float:
        """Feed each stream these tokens from a position on, one a step; the seconds it took."""
        self._forget(start)
        return sum(
            self._decode([(stream, position, token, True) for stream in range(streams)])
            for position, token in enumerate(tokens, start)
        )

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        self.prefill(tokens, every_logit=True)
        pointer = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(pointer, (len(tokens), self._vocabulary)).copy()

    def _forget(self, start: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, start, -1)

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> float:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, (stream, position, token, wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, stream

        def decode() -> None:
            if llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError("llama_decode failed")

        return seconds(decode)


def quantized_file(source: Path, quantization: str) -> Path:
    cache = cache_directory("benchmark-peers")
    file = cache / f"{source.name}-{quantization}-{llama_cpp.__version__}.gguf"
    if not file.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            plain, quantized = Path(scratch, "plain.gguf"), Path(scratch, "quantized.gguf")
            write_gguf(read_directory(source), plain)
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = gguf.LlamaFileType[f"MOSTLY_{quantization}"]
            if llama_cpp.llama_model_quantize(
                bytes(plain), bytes(quantized), ctypes.byref(settings)
            ):
                raise RuntimeError(f"llama.cpp cannot quantise {source}")
            quantized.replace(file)
    return file
