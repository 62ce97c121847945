"""A GGUF file's metadata and its list of tensors, checked against the file's size.

The `gguf` package's own reader believes every count that it is told, and takes seconds over a
vocabulary, so only its tables and its arithmetic are used.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.store.files import LFS_POINTER, REFETCH, lfs_pointer

MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
"""Keys, and tensors."""
MAX_STRINGS = 1 << 21
"""In all of a file's lists. The largest vocabularies have 800,000 tokens and merges."""
MAX_SIZE = 1 << 24
"""For a tensor's dimensions, and for sizes in the metadata."""

_USUAL_HEADER_BYTES = 16 << 20
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    type: int
    shape: tuple[int, ...]
    """With the rows first, as numpy has it."""
    offset: int


@dataclass(frozen=True, slots=True)
class _Strings:
    """Left as they are stored until someone wants them."""

    data: bytes

    def decode(self) -> list[str]:
        data, at, strings = self.data, 0, []
        while at < len(data):
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            strings.append(data[start:at].decode(errors="replace"))
        return strings


class Metadata:
    """`{arch}` in a key stands for the architecture. A key without a default must be there."""

    def __init__(self, file: Path, values: dict[str, object]) -> None:
        self.file = file
        self._values = values

    def __contains__(self, key: str) -> bool:
        return self._name(key) in self._values

    def changed(self, values: dict[str, object]) -> "Metadata":
        return Metadata(self.file, self._values | {self._name(k): v for k, v in values.items()})

    def as_architecture(self, name: str) -> "Metadata":
        old = self._name("{arch}.")
        moved = {f"{name}.{k[len(old) :]}": v for k, v in self._values.items() if k.startswith(old)}
        return self.changed({**moved, "general.architecture": name})

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._name(key)), np.ndarray)

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "text", str))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", bool))

    def count(self, key: str, default: int | None = None, *, least: int = 0) -> int:
        wanted = f"a whole number from {least} to {MAX_SIZE:,}"
        if not least <= (value := int(self._get(key, default, wanted, int))) <= MAX_SIZE:
            raise self.wrong(key, wanted)
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return self.count(key, default, least=1)

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := self._get(key, default, "a number", int, float)) < math.inf:
            raise self.wrong(key, "finite, and not negative")
        return float(value)

    def index(self, key: str, count: int) -> int | None:
        """Into a list of this length. As in llama.cpp, one that lies outside it is no index."""
        index = int(self._get(key, -1, "a whole number", int))
        return index if 0 <= index < count else None

    def numbers(self, key: str, default: NDArray[Any] | None = None) -> NDArray[Any]:
        return np.asarray(self._get(key, default, "a list of numbers", np.ndarray))

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        if default is not None and key not in self:
            return default
        strings: _Strings = self._get(key, None, "a list of texts", _Strings)
        return strings.decode()

    def wrong(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"{self.file}: `{self._name(key)}` must be {wanted}; {REFETCH}")

    def _get(self, key: str, default: object, wanted: str, *kinds: type) -> Any:
        if (value := self._values.get(self._name(key), default)) is None:
            raise ModelError(f"{self.file} lacks `{self._name(key)}`; {REFETCH}")
        if type(value) not in kinds:
            raise self.wrong(key, wanted)
        return value

    def _name(self, key: str) -> str:
        return key.replace("{arch}", str(self._values.get("general.architecture")))


def read_header(file: Path) -> tuple[Metadata, dict[str, Entry]]:
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:  # noqa: PTH123
            size = os.fstat(stream.fileno()).st_size
            for limit in (_USUAL_HEADER_BYTES, MAX_HEADER_BYTES):
                stream.seek(0)
                try:
                    return _Parser(file, stream.read(min(size, limit)), size).parse()
                except struct.error:
                    if size <= limit:
                        break
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}; {REFETCH}") from None
    raise ModelError(
        f"{file} is cut short or damaged: its header does not end within the file, or within "
        f"{MAX_HEADER_BYTES >> 20} MiB; {REFETCH}"
    )


def stored_bytes(type: int, values: int) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[type]
    return int(values // block * block_bytes)


class _Parser:
    """Raises `struct.error` on reaching the end of `data`."""

    def __init__(self, file: Path, data: bytes, file_size: int) -> None:
        self._file, self._data, self._file_size = file, data, file_size
        self._at = self._strings = 0

    def parse(self) -> tuple[Metadata, dict[str, Entry]]:
        self._check_format()
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        values = {self._text(): self._value() for _ in range(key_count)}
        listed = {self._text(): self._tensor() for _ in range(tensor_count)}
        if (len(values), len(listed)) != (key_count, tensor_count):
            raise self._damaged("two of its keys or tensors have one name")
        metadata = Metadata(self._file, values)
        alignment = metadata.size("general.alignment", 32)
        start = end = self._at + -self._at % alignment
        entries = {}
        for name, (offset, type, shape) in sorted(listed.items(), key=lambda item: item[1]):
            if type not in gguf.GGML_QUANT_SIZES:
                raise unreadable(self._file, name, f"number {type}")
            if not all(0 < n <= MAX_SIZE for n in shape) or (
                shape[-1] % gguf.GGML_QUANT_SIZES[type][0]
            ):
                raise self._damaged(f"{shown(name)} has the shape {list(shape)}")
            if start + offset != end + (start - end) % alignment:
                raise self._damaged(f"{shown(name)} does not start where the tensor before it ends")
            entries[name] = Entry(self._file, type, shape, start + offset)
            end = start + offset + stored_bytes(type, math.prod(shape))
        if entries and end > self._file_size:
            raise ModelError(
                f"{self._file} is cut short ({self._file_size:,} of {end:,} bytes); {REFETCH}"
            )
        return metadata, entries

    def _check_format(self) -> None:
        if self._data.startswith(LFS_POINTER):
            raise lfs_pointer(self._file)
        if self._data[:4] in (b"lmgg", b"fmgg", b"tjgg"):
            raise ModelError(f"{self._file} is in GGML, which GGUF replaced; use a GGUF file")
        if self._data[:4] != b"GGUF":
            raise ModelError(
                f"{self._file} is a file, but not a GGUF file; name one, or the directory that "
                "holds config.json and .safetensors weights"
            )
        self._at = 4
        if (version := self._number("I")) not in (2, 3):
            form = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
            raise ModelError(f"{self._file} is {form}; use a little-endian GGUF of version 2 or 3")

    def _tensor(self) -> tuple[int, int, tuple[int, ...]]:
        if not 0 < (dimensions := self._number("I")) <= 4:
            raise self._damaged(f"a tensor has {dimensions:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        type, offset = self._number("I"), self._number("Q")
        return offset, type, shape

    def _value(self) -> object:
        if (kind := self._number("I")) == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._number(self._format(kind))
        kind, count = self._number("I"), self._number("Q")
        if kind != _STRING:
            number = np.dtype("<" + self._format(kind))
            return np.frombuffer(self._take(count * number.itemsize), number)
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise self._damaged(f"it lists over {MAX_STRINGS:,} texts")
        data, at, length = self._data, self._at, _LENGTH.unpack_from
        try:
            for _ in range(count):
                at += 8 + length(data, at)[0]
        except OverflowError:
            raise struct.error from None
        return _Strings(self._take(at - self._at))

    def _format(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value is of the unknown type {kind}")
        return _NUMBERS[kind]

    def _count(self, what: str) -> int:
        if (count := int(self._number("Q"))) > MAX_ENTRIES:
            raise self._damaged(f"it claims {count:,} {what}, and the most is {MAX_ENTRIES:,}")
        return count

    def _text(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, format: str) -> Any:
        return struct.unpack("<" + format, self._take(struct.calcsize("<" + format)))[0]

    def _take(self, count: int) -> bytes:
        if self._at + count > len(self._data):
            raise struct.error
        self._at += count
        return self._data[self._at - count : self._at]

    def _damaged(self, how: str) -> ModelError:
        return ModelError(f"{self._file} is damaged: {how}; {REFETCH}")


def unreadable(file: Path, tensor: str, type: str) -> ModelError:
    return ModelError(
        f"{file} holds {shown(tensor)} in the type {type}, which wasmllm cannot read; use another "
        "quantisation, such as Q4_K_M or Q8_0"
    )


def shown(name: str) -> str:
    """A name from a file, fit to stand in a message."""
    return f"`{repr(name[:80])[1:-1]}`"
