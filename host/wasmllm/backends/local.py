"""The back end that runs models on this machine, each in a worker process."""

import logging
from dataclasses import replace

from wasmllm.backends.model_cache import ModelCache
from wasmllm.calls import Call
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import InferenceError
from wasmllm.inference import Chat, GenerateRequest, Message, ModelStatus, Request, Result, Text
from wasmllm.machine import usable_memory
from wasmllm.store.catalog import Catalog

log = logging.getLogger(__name__)

DEFAULT_MEMORY_SHARE = 0.8


class LocalBackend:
    """Expects requests that have passed the `Gate`."""

    def __init__(self, config: RuntimeConfig, memory_budget_mib: int | None = None) -> None:
        self._config = config
        self._catalog = Catalog(config)
        budget = (memory_budget_mib or 0) << 20 or int(usable_memory() * DEFAULT_MEMORY_SHARE)
        self._cache = ModelCache(config, self._catalog, budget)
        for name in preloaded(config):
            try:
                self._cache.preload(name)
            except InferenceError as error:
                log.warning("cannot preload `%s`: %s", name, error)

    def submit(self, request: Request[Result]) -> Call[Result]:
        match request:
            case GenerateRequest(prompt=Text(text)):
                if self._config.model(request.model).prompt_format == "chat":
                    request = replace(request, prompt=Chat((Message("user", (text,)),)))
        return self._cache.submit(request)

    def models(self) -> list[str]:
        return self._catalog.names()

    def status(self) -> list[ModelStatus]:
        return self._cache.status()

    def close(self) -> None:
        self._cache.close()


def preloaded(config: RuntimeConfig) -> list[str]:
    return [name for name, m in config.tables.models.items() if m.preload and m.remote is None]
