"""A model in one GGUF file, or in the several that it was split into."""

import functools
from pathlib import Path

from wasmllm.errors import ModelError
from wasmllm.store.files import REFETCH
from wasmllm.store.gguf.header import MAX_ENTRIES, read_header
from wasmllm.store.gguf.tensors import open_tensor
from wasmllm.store.gguf.translation import translate
from wasmllm.store.gguf.vocabulary import Vocabulary


class GgufModel:
    def __init__(self, files: tuple[Path, ...]) -> None:
        self._metadata, entries = read_header(files[0])
        if (count := self._metadata.count("split.count", 0) or 1) != len(files):
            raise ModelError(
                f"{files[0]} is one of {count} parts; keep them together, under names that end as "
                f"in -00001-of-{count:05}.gguf"
            )
        for number, file in enumerate(files[1:], 1):
            metadata, more = read_header(file)
            if metadata.count("split.no", 0) != number or len(entries) > MAX_ENTRIES:
                raise ModelError(f"{file} is not part {number + 1} of {files[0].name}; {REFETCH}")
            entries |= more
        if (count := self._metadata.count("split.tensors.count", 0)) and count != len(entries):
            raise ModelError(
                f"{files[0]} and its other parts hold {len(entries)} of {count} tensors; {REFETCH}"
            )
        tensors = {name: open_tensor(name, entry) for name, entry in entries.items()}
        self.config, self.tensors, self.pooling = translate(self._metadata, tensors)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._metadata)
