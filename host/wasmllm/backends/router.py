"""Sends each request to the place where its model runs."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

from wasmllm.backends.calls import Call
from wasmllm.engine.events import Request
from wasmllm.inference import (
    Deadline,
    DetokenizeRequest,
    Embeddings,
    EmbedRequest,
    EvaluateRequest,
    Evaluation,
    GenerateRequest,
    Generation,
    ModelStatus,
    Relevance,
    RerankRequest,
    TokenizeRequest,
)


class Destination(Protocol):
    """Local workers, a remote server or Ray Serve."""

    def submit(self, request: Request) -> Call:
        """Start on a request that has passed the `Gate`, without waiting."""

    def models(self) -> list[str]: ...

    def status(self) -> list[ModelStatus]: ...

    def close(self) -> None: ...


class Router:
    def __init__(self, default: Destination, by_name: Mapping[str, Destination]) -> None:
        self._default = default
        self._by_name = by_name
        self._all = [default, *by_name.values()]

    def generate(self, request: GenerateRequest) -> Generation:
        return self._submit(request)

    def embed(self, request: EmbedRequest, deadline: Deadline) -> Embeddings:
        return cast(Embeddings, self._result(request, deadline))

    def rerank(self, request: RerankRequest, deadline: Deadline) -> Relevance:
        return cast(Relevance, self._result(request, deadline))

    def evaluate(self, request: EvaluateRequest, deadline: Deadline) -> Evaluation:
        return cast(Evaluation, self._result(request, deadline))

    def tokenize(self, request: TokenizeRequest, deadline: Deadline) -> tuple[int, ...]:
        return cast(tuple[int, ...], self._result(request, deadline))

    def detokenize(self, request: DetokenizeRequest, deadline: Deadline) -> str:
        return cast(str, self._result(request, deadline))

    def models(self) -> list[str]:
        return sorted({name for destination in self._all for name in destination.models()})

    def status(self) -> list[ModelStatus]:
        return [status for destination in self._all for status in destination.status()]

    def close(self) -> None:
        for destination in self._all:
            destination.close()

    def _submit(self, request: Request) -> Call:
        return self._by_name.get(request.model, self._default).submit(request)

    def _result(self, request: Request, deadline: Deadline) -> Any:
        return self._submit(request).result(deadline)
