"""Models for guests: `wasmllm:llm` and Spin's `llm`, on any back end."""

from wasmllm.capabilities import AppContext, Capability, Grants, Prepare
from wasmllm.capabilities.llm.access import Access
from wasmllm.capabilities.llm.contexts import CONTEXTS, Contexts
from wasmllm.capabilities.llm.generation import GENERATION, Generations
from wasmllm.capabilities.llm.models import MODELS, Models
from wasmllm.capabilities.llm.polling import POLLING, Polling
from wasmllm.capabilities.llm.retrieval import RETRIEVAL, Retrieval
from wasmllm.capabilities.llm.spin import SPIN, SPIN_UNVERSIONED, SpinLlm
from wasmllm.capabilities.llm.types import TYPES, Types
from wasmllm.sandbox import Guest


def _configure(app: AppContext) -> Prepare:
    def prepare(guest: Guest, grants: Grants) -> None:
        access = Access(app.backend, guest, guest.ledger.tenant, grants.models)
        generations = Generations(access)
        guest.provide(generations)
        guest.provide(Contexts(access, generations))
        for host in (Types, Models, Retrieval, Polling, SpinLlm):
            guest.provide(host(access))

    return prepare


_INTERFACES = (TYPES, MODELS, GENERATION, RETRIEVAL, CONTEXTS, POLLING, SPIN, SPIN_UNVERSIONED)
CAPABILITY = Capability(_INTERFACES, _configure)
