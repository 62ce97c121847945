"""`wasmllm:llm/retrieval`: embeddings and reranking."""

import base64

import numpy as np
from numpy.typing import NDArray

from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.types import interface, usage_record
from wasmllm.inference import Embeddings, EmbedRequest, Relevance, RerankRequest

_SCORE_BYTES = 72


class EmbeddingsResult:
    def __init__(self, access: Access, embeddings: Embeddings) -> None:
        self._charge = access.guest.charge(embeddings.vectors.nbytes)
        self._embeddings = embeddings

    def vectors(self) -> NDArray[np.float32]:
        return self._embeddings.vectors

    def packed(self) -> str:
        return base64.b64encode(self.vectors().astype("<f4", copy=False).tobytes()).decode()

    def dimensions(self) -> int:
        return int(self.vectors().shape[-1])

    def usage(self) -> dict[str, int]:
        return usage_record(self._embeddings.usage)

    def truncated(self) -> tuple[int, ...]:
        return self._embeddings.truncated

    def close(self) -> None:
        self._charge.close()


class RelevanceResult:
    def __init__(self, access: Access, relevance: Relevance) -> None:
        self._charge = access.guest.charge(_SCORE_BYTES * len(relevance.scores))
        self._relevance = relevance

    def scores(self) -> tuple[float, ...]:
        return self._relevance.scores

    def usage(self) -> dict[str, int]:
        return usage_record(self._relevance.usage)

    def truncated(self) -> tuple[int, ...]:
        return self._relevance.truncated

    def close(self) -> None:
        self._charge.close()


class Retrieval:
    def __init__(self, access: Access) -> None:
        self._access = access

    def embed(self, model: str, texts: list[str]) -> EmbeddingsResult:
        return EmbeddingsResult(self._access, embed(self._access, model, texts))

    def rerank(self, model: str, query: str, documents: list[str]) -> RelevanceResult:
        access = self._access
        access.require(model)
        request = RerankRequest(
            model=model, tenant=access.tenant, query=query, documents=tuple(documents)
        )
        return RelevanceResult(access, access.ask(request))


def embed(access: Access, model: str, texts: list[str]) -> Embeddings:
    access.require(model)
    request = EmbedRequest(model=model, tenant=access.tenant, texts=tuple(texts))
    return access.ask(request)


RETRIEVAL = interface(
    "retrieval", Retrieval, embeddings=EmbeddingsResult, relevance=RelevanceResult
)
