"""A GGUF file's tensors, with the values and the order of rows that transformers has."""

from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from wasmllm.store.gguf.header import Entry, stored_bytes, unreadable
from wasmllm.store.weights import StoredTensor

_FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class GgufTensor(StoredTensor):
    paired_head: int = 0
    """The size of a head whose rows llama.cpp has reordered, so as to rotate neighbours."""
    added: float = 0
    """What llama.cpp has added to every value."""

    @property
    def quantized(self) -> bool:
        return self.dtype not in _FLOATS

    @property
    def number_format(self) -> str:
        return "F16" if self.quantized else self.dtype

    def read_blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        head, stop = self.paired_head or 1, min(stop, self.shape[0])
        first = start - start % head
        data = StoredTensor.read_blocks(self, first, stop + -stop % head)
        if self.paired_head:
            data = data.reshape(-1, head // 2, 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        return data[start - first : stop - first]

    def read_raw(self, start: int, stop: int) -> NDArray[Any]:
        if self.quantized:
            return self._values(start, stop).astype(self.number_type)
        return StoredTensor.read_raw(self, start, stop)

    def read_into(self, rows: NDArray[np.float32], start: int = 0) -> None:
        rows[:] = self._values(start, start + len(rows)).reshape(rows.shape)
        if self.added:
            rows -= self.added

    def _values(self, start: int, stop: int) -> NDArray[np.float32]:
        blocks = self.read_blocks(start, stop)
        with np.errstate(all="ignore"):  # What is not finite is refused when it is packed.
            values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.dtype])
        return np.asarray(values)

    def _bytes(self, values: int) -> int:
        return stored_bytes(gguf.GGMLQuantizationType[self.dtype], values)


@dataclass(frozen=True, slots=True)
class JoinedExperts(StoredTensor):
    """[expert][its gate's rows, then its other rows][column], where the file has two tensors."""

    halves: tuple[GgufTensor, GgufTensor]

    @property
    def number_format(self) -> str:
        return "F32"

    def rows(self, start: int, stop: int) -> StoredTensor:
        height = self.shape[1] // 2
        run, first = divmod(start, height)
        if first + stop - start > height:
            raise ValueError("the rows lie in both of the file's tensors")
        first += run // 2 * height
        return self.halves[run % 2].rows(first, first + stop - start)

    def holds(self, part: StoredTensor) -> bool:
        return any(half.holds(part) for half in self.halves)

    def read_into(self, rows: NDArray[np.float32], start: int = 0) -> None:
        for half, target in zip(self.halves, np.split(rows, 2, axis=1), strict=True):
            half.read_into(target, start)


def open_tensor(name: str, entry: Entry) -> GgufTensor:
    kind = gguf.GGMLQuantizationType(entry.type)
    readable = kind.name in _FLOATS or (hasattr(gguf.quants, kind.name) and len(entry.shape) > 1)
    if not readable:
        raise unreadable(entry.file, name, kind.name)
    return GgufTensor(entry.file, kind.name, entry.shape, entry.offset)
