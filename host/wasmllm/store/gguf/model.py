"""A model in one GGUF file, or in the several that it was split into."""

import functools
import re
from pathlib import Path
from typing import Any

from wasmllm.errors import ModelError
from wasmllm.store.files import REFETCH
from wasmllm.store.gguf.header import MAX_ENTRIES, read_header
from wasmllm.store.gguf.ollama import standardize
from wasmllm.store.gguf.tensors import open_tensor
from wasmllm.store.gguf.translation import translate
from wasmllm.store.gguf.vocabulary import Vocabulary

_PAIR_TEMPLATE = (
    "{% set texts = {'{query}': messages[0].content, '{document}': messages[1].content} %}"
    "{% for piece in pieces %}{{ texts.get(piece, piece) }}{% endfor %}"
)
"""A reranker's prompt is no Jinja, but text with two gaps, so it goes in as a variable."""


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
        self._metadata, tensors = standardize(self._metadata, tensors)
        self.translation = translate(self._metadata, tensors)

    @property
    def answers_yes_or_no(self) -> bool:
        """Whether it is a reranker whose score is how much likelier its first label is."""
        if self.translation.config.get("num_labels") != 2:
            return False
        return self._metadata.strings("{arch}.classifier.output_labels", []) == ["yes", "no"]

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file of this name would hold."""
        prompt = self._metadata.text("tokenizer.chat_template.rerank", "")
        if not prompt or "num_labels" not in self.translation.config:
            return self.vocabulary.settings(name)
        if name == "sentence_bert_config.json":
            pieces = re.split(r"(\{query\}|\{document\})", prompt)
            return {
                "modality_config": {"message": {"format": "flat"}},
                "processing_kwargs": {"chat_template": {"pieces": pieces}},
            }
        return self.vocabulary.settings(name) | {"chat_template": _PAIR_TEMPLATE}

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._metadata)
