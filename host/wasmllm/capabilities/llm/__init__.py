"""Models for guests: `wasmllm:llm` and Spin's `llm`, on any back end."""

from collections.abc import Iterable

from wasmllm.calls import Backend
from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.contexts import CONTEXTS, Contexts
from wasmllm.capabilities.llm.generation import GENERATION, Generations
from wasmllm.capabilities.llm.models import MODELS, Models
from wasmllm.capabilities.llm.retrieval import RETRIEVAL, Retrieval
from wasmllm.capabilities.llm.spin import SPIN, SPIN_UNVERSIONED, SpinLlm
from wasmllm.capabilities.llm.types import TYPES, Types
from wasmllm.sandbox import Guest

INTERFACES = (TYPES, MODELS, GENERATION, RETRIEVAL, CONTEXTS, SPIN, SPIN_UNVERSIONED)


class LlmCapability:
    """One for each host."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def provide(self, guest: Guest, tenant: str, models: Iterable[str]) -> None:
        """Let one instance use these models, at this tenant's cost."""
        access = Access(self._backend, guest, tenant, frozenset(models))
        generations = Generations(access)
        guest.provide(generations)
        guest.provide(Contexts(access, generations))
        for host in (Types, Models, Retrieval, SpinLlm):
            guest.provide(host(access))
