"""Embeddings and reranking."""

import base64
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from wasmllm_sdk._bindings.imports import llm_retrieval
from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._errors import calls_host
from wasmllm_sdk.llm._results import Usage, usage_of


@dataclass(frozen=True)
class Embeddings:
    packed: bytes = field(repr=False)
    """All the vectors end to end, as little-endian float32: the form to store them in."""
    dimensions: int
    usage: Usage
    truncated: list[int]
    """The positions of the texts that were cut to the model's length."""

    @cached_property
    def embeddings(self) -> list[list[float]]:
        """One vector for each text."""
        numbers, width = array("f", self.packed), self.dimensions or 1
        return [numbers[start : start + width].tolist() for start in range(0, len(numbers), width)]


@dataclass(frozen=True)
class Ranked:
    index: int
    """The document's position as it was given."""
    document: str
    score: float


@dataclass(frozen=True)
class Ranking:
    results: list[Ranked]
    """Most relevant first."""
    usage: Usage
    truncated: list[int]
    """The positions of the documents that were cut to the model's length."""


@calls_host
def generate_embeddings(model: str, texts: Iterable[str]) -> Embeddings:
    """A vector for each text. One call with many texts is far faster than many calls."""
    with llm_retrieval.embed(_values.text(model, "model"), _values.texts(texts, "texts")) as result:
        packed = base64.b64decode(result.packed())
        return Embeddings(packed, result.dimensions(), usage_of(result.usage()), result.truncated())


@calls_host
def rerank(model: str, query: str, documents: Iterable[str]) -> Ranking:
    """Order documents by their relevance to a query, with a cross-encoder."""
    listed = _values.texts(documents, "documents")
    with llm_retrieval.rerank(
        _values.text(model, "model"), _values.text(query, "the query"), listed
    ) as result:
        ranked = [Ranked(at, listed[at], score) for at, score in enumerate(result.scores())]
        ranked.sort(key=lambda entry: -entry.score)
        return Ranking(ranked, usage_of(result.usage()), result.truncated())
