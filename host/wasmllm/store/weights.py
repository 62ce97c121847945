"""Finding a directory's safetensors files, and checking that they are whole."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.store.files import (
    LFS_POINTER,
    REFETCH,
    is_inside,
    is_present,
    lfs_pointer,
    read_object,
)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    dtype: str
    """As safetensors names it: F32, F16, BF16, ..."""
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""

    @property
    def number_format(self) -> str:
        """What `read_raw` gives, which for a quantised tensor is not its `dtype`."""
        return self.dtype

    @property
    def number_type(self) -> np.dtype[Any]:
        """bfloat16 is held as its bits: the safetensors library would need torch for it."""
        if self.number_format not in _FLOATS:
            raise ModelError(f"{self.file} holds {self.dtype} weights; use a floating-point copy")
        return np.dtype(_FLOATS[self.number_format])

    @property
    def row_count(self) -> int:
        """With three dimensions, the rows are those of its matrices, one after another."""
        return math.prod(self.shape[:-1] or self.shape)

    def rows(self, start: int, stop: int) -> "StoredTensor":
        columns = self.shape[1:][-1:]
        offset = self.offset + start * self._bytes(math.prod(columns))
        return replace(self, shape=(stop - start, *columns), offset=offset)

    def holds(self, part: "StoredTensor") -> bool:
        """Whether `part` is this tensor, or some of its rows."""
        if (self.file, self.dtype) != (part.file, part.dtype):
            return False
        return 0 <= part.offset - self.offset < self._bytes(math.prod(self.shape))

    def read_blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes of rows. They are read and not mapped, so they never count as our memory."""
        row_bytes = self._bytes(math.prod(self.shape[1:]))
        rows = min(stop, math.prod(self.shape[:1])) - start
        offset = self.offset + start * row_bytes
        data = np.fromfile(self.file, np.uint8, rows * row_bytes, offset=offset)
        if data.size < rows * row_bytes:
            raise ModelError(f"{self.file} was cut short while it was being read; {REFETCH}")
        return data.reshape(rows, row_bytes)

    def read_raw(self, start: int, stop: int) -> NDArray[Any]:
        return self.read_blocks(start, stop).view(self.number_type)

    def read(self) -> NDArray[np.float32]:
        values = np.empty(self.shape, np.float32)
        self.read_into(np.atleast_1d(values))
        return values

    def read_into(self, rows: NDArray[np.float32], start: int = 0) -> None:
        raw = self.read_raw(start, start + len(rows)).reshape(rows.shape)
        if self.dtype == "BF16":
            np.left_shift(raw, 16, out=rows.view(np.uint32), dtype=np.uint32)
        else:
            rows[:] = raw

    def _bytes(self, values: int) -> int:
        return values * self.number_type.itemsize


def find_weight_files(directory: Path) -> tuple[Path, ...]:
    """Each file once, chosen as transformers chooses: the single file before the index."""
    if is_present(directory / SINGLE):
        return (directory / SINGLE,)
    if not is_present(directory / INDEX):
        raise ModelError(_why_no_weights(directory))
    shards = read_object(directory / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(map(_is_shard, shards.values())):
        raise ModelError(
            f"{directory / INDEX} needs a `weight_map` that names .safetensors files in its "
            f"directory; {REFETCH}"
        )
    return tuple(directory / name for name in sorted(set(shards.values())))


def read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if stream.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                raise lfs_pointer(file)
            length = int.from_bytes(stream.read(8), "little")
            header = stream.read(length) if length <= min(size, MAX_HEADER_BYTES) else b""
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}; {REFETCH}") from None
    try:
        raw = msgspec.json.decode(header, type=dict[str, object])
        raw.pop("__metadata__", None)
        entries = msgspec.convert(raw, dict[str, _Entry])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise ModelError(f"{file} is damaged, or is not a safetensors file; {REFETCH}") from None
    start = 8 + length
    expected = start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < expected:
        raise ModelError(f"{file} is cut short ({size:,} of {expected:,} bytes); {REFETCH}")
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        if entry.dtype in _FLOATS:
            needed = math.prod(entry.shape) * np.dtype(_FLOATS[entry.dtype]).itemsize
            if end - begin != needed:
                raise ModelError(f"{file} is damaged: `{name}` has the wrong size; {REFETCH}")
    return {
        name: StoredTensor(file, entry.dtype, entry.shape, start + entry.data_offsets[0])
        for name, entry in entries.items()
    }


def _is_shard(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and is_inside(name)


def _why_no_weights(directory: Path) -> str:
    if is_present(directory / ADAPTER_CONFIG):
        return (
            f"{directory} is a LoRA adapter, not a whole model; in the runtime config, give it as "
            "a model's `adapter`, with the name of the model that it was trained on as `base`"
        )
    for file in sorted(directory.iterdir()):
        if file.suffix == ".safetensors":
            return (
                f"{directory} has {file.name}, but neither {SINGLE} nor {INDEX}; if that file is "
                f"the whole model, rename it to {SINGLE}, or else {REFETCH}"
            )
    for file in sorted(directory.iterdir()):
        if file.suffix in _PICKLES and file.name != "training_args.bin":
            return (
                f"{file} is a pickle, which can run code and is never loaded; use a copy of the "
                "model with .safetensors weights"
            )
        if file.suffix in (".ggml", ".onnx"):
            return (
                f"{file} is in another engine's format; use the original model with .safetensors "
                "weights, or a GGUF file"
            )
    return f"{directory} has no {SINGLE}; if a download was interrupted, {REFETCH}"
