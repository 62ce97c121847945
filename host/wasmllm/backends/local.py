"""The back end that runs models on this machine, each in a worker process."""

import logging
from dataclasses import replace
from typing import cast

from wasmllm.backends.model_cache import ModelCache
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import InferenceError
from wasmllm.inference import (
    Chat,
    Deadline,
    DetokenizeRequest,
    Embeddings,
    EmbedRequest,
    EvaluateRequest,
    Evaluation,
    GenerateRequest,
    Generation,
    Message,
    ModelStatus,
    Relevance,
    RerankRequest,
    Text,
    TokenizeRequest,
)
from wasmllm.machine import usable_memory
from wasmllm.models.catalog import Catalog

log = logging.getLogger(__name__)

DEFAULT_MEMORY_SHARE = 0.8


class LocalBackend:
    """Expects requests that have passed the `Gate`."""

    def __init__(self, config: RuntimeConfig, memory_budget_mib: int | None = None) -> None:
        self._config = config
        self._catalog = Catalog(config)
        budget = (memory_budget_mib or 0) << 20 or int(usable_memory() * DEFAULT_MEMORY_SHARE)
        self._cache = ModelCache(config, self._catalog, budget)
        for name in [name for name, model in config.tables.models.items() if model.preload]:
            try:
                self._cache.preload(name)
            except InferenceError as error:
                log.warning("cannot preload `%s`: %s", name, error)

    def generate(self, request: GenerateRequest) -> Generation:
        prompt = request.prompt
        if isinstance(prompt, Text) and self._config.model(request.model).prompt_format == "chat":
            request = replace(request, prompt=Chat((Message("user", (prompt.text,)),)))
        return self._cache.submit(request)

    def embed(self, request: EmbedRequest, deadline: Deadline) -> Embeddings:
        return cast(Embeddings, self._cache.submit(request).result(deadline))

    def rerank(self, request: RerankRequest, deadline: Deadline) -> Relevance:
        return cast(Relevance, self._cache.submit(request).result(deadline))

    def evaluate(self, request: EvaluateRequest, deadline: Deadline) -> Evaluation:
        return cast(Evaluation, self._cache.submit(request).result(deadline))

    def tokenize(self, request: TokenizeRequest, deadline: Deadline) -> tuple[int, ...]:
        return cast(tuple[int, ...], self._cache.submit(request).result(deadline))

    def detokenize(self, request: DetokenizeRequest, deadline: Deadline) -> str:
        return cast(str, self._cache.submit(request).result(deadline))

    def models(self) -> list[str]:
        return self._catalog.names()

    def status(self) -> list[ModelStatus]:
        return self._cache.status()

    def close(self) -> None:
        self._cache.close()
