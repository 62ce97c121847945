"""The cache of packed weights: written once, whole or not at all, and mapped ever after."""

import contextlib
import hashlib
import itertools
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from wasmllm import seals
from wasmllm.errors import ModelError
from wasmllm.kernels.interface import BLOCK, PANEL
from wasmllm.kernels.library import Kernels, instruction_set
from wasmllm.machine import cache_directory
from wasmllm.runners.native.kept import Kept
from wasmllm.runners.native.weights import Matrix, Measured, Weight
from wasmllm.store.directory import ModelDirectory

FORMAT_VERSION = 4
"""Raise it whenever the same tensors would be packed to other bytes."""

_CACHE = "packed-weights"
_ALIGNMENT = 64

logger = logging.getLogger(__name__)

Offsets = dict[Weight, list[int]]
Pieces = Iterator[tuple[Weight, int, NDArray[np.uint8]]]
"""Packed bytes, a few at a time, after their weight and their place in the file."""


class PackedWeights:
    def __init__(self, mapping: mmap.mmap, offsets: Offsets) -> None:
        self._mapping = mapping
        self._memory = np.frombuffer(mapping, np.uint8)
        self._offsets = offsets
        self._panels: dict[Matrix | Kept, NDArray[Any]] = {}

    def evict(self) -> None:
        """Give back the memory of what has been read so far."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def addresses(self, weight: Weight) -> list[int]:
        """Of each of its sections."""
        return [self._memory.ctypes.data + offset for offset in self._offsets[weight]]

    def panels(self, weight: Matrix | Kept) -> int:
        """The address of a list of kept panels, in the order of the weight's rows."""
        if weight not in self._panels:
            parts = weight.kept if isinstance(weight, Matrix) else (weight,)
            runs = [part.panels(self.addresses(part)).reshape(-1, BLOCK // PANEL) for part in parts]
            alternate = isinstance(weight, Matrix) and weight.gated
            self._panels[weight] = np.concatenate(runs, axis=int(alternate))
        return self._panels[weight].ctypes.data

    def balance(self, matrix: Matrix) -> NDArray[np.float32]:
        start = self._offsets[matrix][-1]
        return self._memory[start : start + matrix.section_bytes[-1]].view(np.float32)

    def first_damaged(self, kernels: Kernels, measured: Measured) -> Weight | None:
        for weight, offset, piece in _pieces(self._offsets, kernels, measured):
            if not np.array_equal(self._memory[offset : offset + len(piece)], piece):
                return weight
        return None


def packed_path(directory: ModelDirectory, weights: Sequence[Weight], label: str) -> Path:
    """The name changes with the weight files, and with what is made of them."""
    # The time of the last change of status catches a copy that keeps its modification time.
    stamps = [
        (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for status in map(Path.stat, directory.weight_files)
    ]
    folder = cache_directory(_CACHE) / _digest(directory.path.resolve())
    # Instruction sets round differently, and a pack is verified by making it again.
    return folder / f"{label}-{instruction_set()}.{_digest((FORMAT_VERSION, stamps, weights))}.bin"


def open_packed(
    directory: ModelDirectory,
    weights: Sequence[Weight],
    label: str,
    kernels: Kernels,
    measure: Callable[[], Measured],
) -> PackedWeights:
    offsets, size = _lay_out(weights)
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
            for stale in path.parent.glob(path.name.partition(".")[0] + ".*"):
                seals.remove(stale)
            _write(path, _pieces(offsets, kernels, measure()), size)
            return PackedWeights(_map(path, size), offsets)
    except OSError as error:
        raise ModelError(
            f"cannot pack the weights of {directory.path} ({error}); the cache needs "
            f"{size >> 20:,} MiB, and WASMLLM_CACHE_DIR says where it is"
        ) from None


def pack_draft(weights: Sequence[Weight], kernels: Kernels) -> PackedWeights:
    """Without measurements, in a file that lasts as long as the result."""
    offsets, size = _lay_out(weights)
    with tempfile.TemporaryFile(dir=cache_directory(_CACHE)) as file:
        _fill(file, _pieces(offsets, kernels, {}), size)
        return PackedWeights(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), offsets)


def prune_cache() -> None:
    """Remove what was packed from directories that are gone."""
    for source in cache_directory(_CACHE).glob("*/source"):
        with contextlib.suppress(OSError):
            if not Path(os.fsdecode(source.read_bytes())).exists():
                shutil.rmtree(source.parent)


def _lay_out(weights: Sequence[Weight]) -> tuple[Offsets, int]:
    """Where each section starts in the file, and the file's size."""
    offsets: Offsets = {}
    end = 0
    stored = ((isinstance(weight, Matrix) and weight.kept) or (weight,) for weight in weights)
    for weight in dict.fromkeys(itertools.chain.from_iterable(stored)):
        offsets[weight] = []
        for size in weight.section_bytes:
            offsets[weight].append(end)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return offsets, end


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _pieces(offsets: Offsets, kernels: Kernels, measured: Measured) -> Pieces:
    for weight, starts in offsets.items():
        positions = list(starts)
        for slab in weight.slabs(kernels, measured):
            for section, piece in enumerate(slab):
                yield weight, positions[section], piece.reshape(-1).view(np.uint8)
                positions[section] += piece.nbytes


def _fill(file: IO[bytes], pieces: Pieces, size: int) -> None:
    file.truncate(size)
    for _, offset, piece in pieces:
        file.seek(offset)
        file.write(piece.data)
    file.flush()


def _write(path: Path, pieces: Pieces, size: int) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            _fill(file, pieces, size)
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                # Written pages are small. Read afresh, they can come back as huge ones.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        partial.replace(path)
        seals.seal(path)
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path, size: int) -> mmap.mmap:
    """A file that is damaged, or of the wrong size, counts as missing."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != size or not seals.is_intact(path):
            raise FileNotFoundError(path)
        memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
