"""Models for the guests of any wasmtime host written in Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from wasmllm.backends import open_backend
from wasmllm.capabilities import AppContext, Grants
from wasmllm.capabilities.llm import CAPABILITY
from wasmllm.config.runtime import RuntimeConfig, load_runtime_config
from wasmllm.inference import ModelStatus
from wasmllm.sandbox import Component, Guest, Linker, Store, attach, link, run_command

_VALUE_ALLOWANCE = 21
"""Wasmtime copies a number of 4 bytes through 80. Whatever a guest may hold, it can be given."""


class LlmPlugin:
    """Serves `wasmllm:llm` and Spin's `llm`. Any number of linkers and threads may share it."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._limits = config.tables.limits
        self._backend = open_backend(config)
        self._resources = ExitStack()
        self._resources.callback(self._backend.close)
        self._prepare = CAPABILITY.configure(
            AppContext(self._limits, self._backend, self._resources)
        )

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Read a runtime config. Without one, models are looked up in `.spin/ai-models`."""
        return cls(load_runtime_config(None if path is None else Path(path)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the calls in flight, and end the models' processes."""
        self._resources.close()

    def add_to_linker(self, linker: Linker, component: Component) -> None:
        """Define the model interfaces that `component` imports, after checking their types."""
        link(linker, component, CAPABILITY.interfaces)

    @contextmanager
    def attach(
        self, store: Store, *, tenant: str, models: Iterable[str], timeout: float | None = None
    ) -> Iterator[None]:
        """Grant `models` to the guest in `store`. Leaving the block frees all that it held.

        Once `timeout` seconds have passed, the guest traps in its current or next wait for a model.
        """
        with attach(store, self._guest(tenant, models, timeout)):
            yield

    def run(
        self,
        path: str | os.PathLike[str],
        *,
        tenant: str,
        models: Iterable[str],
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> int:
        """Run a `wasi:cli/run` component on this process's stdio, and return its exit code."""
        guest = self._guest(tenant, models, None)
        return run_command(Path(path), CAPABILITY.interfaces, guest, arguments, environment)

    def status(self) -> list[ModelStatus]:
        """The models that have been used, with their memory and their work."""
        return self._backend.status()

    def _guest(self, tenant: str, models: Iterable[str], timeout: float | None) -> Guest:
        ledger = self._backend.ledgers[tenant]
        guest = Guest(tenant, self._limits, timeout, ledger, value_allowance=_VALUE_ALLOWANCE)
        self._prepare(guest, Grants(frozenset([models] if isinstance(models, str) else models)))
        return guest
