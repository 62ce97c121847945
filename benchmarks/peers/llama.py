"""llama.cpp as a peer. Only `llama_decode` is timed: it pays for no sampling, HTTP or guest."""

import ctypes
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from benchmarks.gguf_file import write_gguf
from benchmarks.harness import seconds
from benchmarks.inputs import model_path, prose_tokens
from benchmarks.peers import Work
from benchmarks.peers.importance import measure_importance
from wasmllm.machine import cache_directory
from wasmllm.store.directory import read_directory

_MAX_BATCH = 8192


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _discard(level: int, text: bytes, data: object) -> None:
    """llama.cpp logs a line for every tensor."""


llama_cpp.llama_log_set(_discard, None)
llama_cpp.llama_backend_init()


def system_info() -> str:
    """The version, and the instructions that it was compiled for."""
    features = llama_cpp.llama_print_system_info().decode().removeprefix("CPU : ").split("|")
    enabled = " ".join(feature.split()[0] for feature in features if feature.strip())
    return f"llama-cpp-python {llama_cpp.__version__} ({enabled})"


@functools.cache
def load_model(name: str, quantization: str, calibration: tuple[int, ...] = ()) -> Any:
    file = quantized_file(model_path(name), quantization, calibration)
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
        length: int,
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


@contextmanager
def ready(
    name: str, quantization: str, threads: int, work: Work, paths: tuple[bool, bool] | None = None
) -> Iterator[Callable[[], float]]:
    prompt, answer = prose_tokens(work.prompt), prose_tokens(work.steps, work.prompt)
    flash, unified = paths or _fastest_paths(replace(work, steps=min(work.steps, 8)), threads)
    llama = Llama(
        load_model(name, quantization),
        threads,
        streams=work.streams,
        length=work.prompt + work.steps + 1,
        flash_attention=flash,
        unified_cache=unified,
    )

    def rate() -> float:
        first = 0 if work.kind == "decode" else llama.prefill(prompt, work.streams)
        return work.rate(first, llama.decode(answer, work.prompt, work.streams))

    with closing(llama):
        llama.prefill(prompt if work.kind == "decode" else prompt[:2], work.streams)
        yield rate


@functools.cache
def _fastest_paths(work: Work, threads: int) -> tuple[bool, bool]:
    """Whether such work is faster with flash attention, and with a unified cache."""
    tries = 1 if work.kind == "prefill" and work.prompt > 256 else 3

    def rate(paths: tuple[bool, bool]) -> float:
        with ready("135M", "Q8_0", threads, work, paths) as sample:
            return max(sample() for _ in range(tries))

    caches = (False, True) if work.streams > 1 else (False,)
    return max(((flash, unified) for flash in (True, False) for unified in caches), key=rate)


def quantized_file(source: Path, quantization: str, calibration: tuple[int, ...] = ()) -> Path:
    """Given `calibration` tokens, it is made with their importance matrix."""
    cache = cache_directory("benchmark-peers")
    kind = f"{quantization}-{hash(calibration):x}" if calibration else quantization
    file = cache / f"{source.name}-{kind}-{llama_cpp.__version__}.gguf"
    if not file.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            plain, quantized = Path(scratch, "plain.gguf"), Path(scratch, "quantized.gguf")
            write_gguf(read_directory(source), plain)
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = gguf.LlamaFileType[f"MOSTLY_{quantization}"]
            if calibration:
                importance = measure_importance(source, calibration)
                entry = llama_cpp.llama_model_imatrix_data
                entries = [
                    entry(name.encode(), np.ctypeslib.as_ctypes(means), len(means))
                    for name, means in importance.items()
                ]
                settings.imatrix = (entry * (len(entries) + 1))(*entries)  # It ends in a null.
            if llama_cpp.llama_model_quantize(
                bytes(plain), bytes(quantized), ctypes.byref(settings)
            ):
                raise RuntimeError(f"llama.cpp cannot quantise {source}")
            quantized.replace(file)
    return file
