"""The cache of packed weights: written once, whole or not at all, and mapped ever after."""

import contextlib
import hashlib
import logging
import mmap
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.kernels.library import Kernels
from wasmllm.machine import cache_directory
from wasmllm.models.directory import ModelDirectory
from wasmllm.models.native.weights import Weight

FORMAT_VERSION = 1
"""Raise it whenever the same tensors would be packed to other bytes."""

_CACHE = "packed-weights"
_ALIGNMENT = 64

logger = logging.getLogger(__name__)

Offsets = dict[Weight, list[int]]


@dataclass(frozen=True)
class PackedWeights:
    memory: NDArray[np.uint8]
    offsets: Offsets

    def addresses(self, weight: Weight) -> list[int]:
        """Of each of its sections."""
        return [self.memory.ctypes.data + offset for offset in self.offsets[weight]]


def packed_path(directory: ModelDirectory, weights: Sequence[Weight], label: str) -> Path:
    """The name changes with the weight files, and with what is made of them."""
    # The time of the last change of status catches a copy that keeps its modification time.
    stamps = [
        (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for status in map(Path.stat, directory.weight_files)
    ]
    layout = [[getattr(weight, field.name) for field in fields(weight)] for weight in weights]
    folder = cache_directory(_CACHE) / _digest(directory.path.resolve())
    return folder / f"{label}-{_digest((FORMAT_VERSION, stamps, layout))}.bin"


def open_packed(
    directory: ModelDirectory, weights: Sequence[Weight], label: str, kernels: Kernels
) -> PackedWeights:
    offsets, size = lay_out(weights)
    try:
        path = packed_path(directory, weights, label)
        with contextlib.suppress(FileNotFoundError):
            return PackedWeights(_map(path, size), offsets)
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.parent / "lock"):
            with contextlib.suppress(FileNotFoundError):
                return PackedWeights(_map(path, size), offsets)
            logger.info("packing %s as %s; later starts will skip this", directory.path, label)
            (path.parent / "source").write_bytes(bytes(directory.path.resolve()))
            prune_cache()
            for stale in path.parent.glob(f"{label}-*"):
                stale.unlink()
            _write(path, offsets, size, kernels)
            return PackedWeights(_map(path, size), offsets)
    except OSError as error:
        raise ModelError(
            f"cannot pack the weights of {directory.path} ({error}); the cache needs "
            f"{size >> 20:,} MiB, and WASMLLM_CACHE_DIR says where it is"
        ) from None


def prune_cache() -> None:
    """Remove what was packed from directories that are gone."""
    for source in cache_directory(_CACHE).glob("*/source"):
        with contextlib.suppress(OSError):
            if not Path(os.fsdecode(source.read_bytes())).exists():
                shutil.rmtree(source.parent)


def lay_out(weights: Sequence[Weight]) -> tuple[Offsets, int]:
    """Where each section starts in the file, and the file's size."""
    offsets: Offsets = {}
    end = 0
    for weight in weights:
        offsets[weight] = []
        for size in weight.section_bytes:
            offsets[weight].append(end)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return offsets, end


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _write(path: Path, offsets: Offsets, size: int, kernels: Kernels) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.truncate(size)
            for weight, starts in offsets.items():
                positions = list(starts)
                for slab in weight.slabs(kernels):
                    for section, piece in enumerate(slab):
                        file.seek(positions[section])
                        positions[section] += file.write(piece.data)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                # Written pages are small. Read afresh, they can come back as huge ones.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path, size: int) -> NDArray[np.uint8]:
    """A file of the wrong size counts as missing."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != size:
            raise FileNotFoundError(path)
        memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
