"""The `[tenants.<name>]` tables."""

from typing import Annotated

from msgspec import Meta

from wasmllm.config.schema import Count, Table


class TenantSettings(Table):
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    tokens_per_minute: Count | None = None
    max_concurrent_requests: Count | None = None
    max_contexts: Count = 256
    api_keys: tuple[str, ...] = ()
    """This and the keys below are for `wasmllm serve`."""
    api_keys_env: str | None = None
    models: tuple[str, ...] | None = None
    admin: bool = False

    def __repr__(self) -> str:
        return f"<tenant with weight {self.weight:g} and {len(self.api_keys)} keys>"
