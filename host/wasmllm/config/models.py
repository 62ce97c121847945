"""The `[models.<name>]` tables."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from wasmllm.config.compute import RemoteServer, Replicas
from wasmllm.config.schema import Count, Seconds, Table

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
Quantize = Literal["auto", "none", "int8", "int4"]
KvCacheDtype = Literal["auto", "float16", "int8"]

DEFAULT_PLACES = 256
ADAPTER_KEYS = (
    *("base", "adapter", "preload", "idle_unload_seconds"),
    *("prompt_format", "thinking", "thinking_budget", "template_arguments"),
)
"""What an adapter's table may set. It shares its base's worker, and so all else."""


class Precision(Table):
    """What decides a model's arithmetic; `auto` is resolved when its files have been read."""

    dtype: Dtype = "auto"
    quantize: Quantize = "auto"
    device: str = "auto"
    kv_cache_dtype: KvCacheDtype = "auto"


class ModelSettings(Table):
    """One table as written. A limit left at None is derived from the model and the machine."""

    path: str | None = None
    hub: str | None = None
    base: str | None = None
    adapter: str | None = None
    dtype: Dtype | Literal["float", "half"] = "auto"
    quantize: Quantize = "auto"
    device: str = "auto"
    kv_cache_dtype: KvCacheDtype = "auto"
    prompt_format: Literal["raw", "chat"] | None = None
    """None is raw, except on a standard OpenAI server, where Spin's guests expect chat."""
    thinking: bool | None = None
    thinking_budget: Annotated[int, Meta(ge=0)] | None = None
    template_arguments: dict[str, Any] | None = None
    """These three are defaults for chats; a request's own values win."""
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    speculation: bool = True
    draft: str | None = None
    max_input_tokens: Count | None = None
    max_total_tokens: Count | None = None
    max_batch_size: Count | None = None
    max_batch_prefill_tokens: Count | None = None
    max_concurrent_requests: Count | None = None
    kv_cache_mib: Count | None = None
    adapter_memory_mib: Count = 1024
    step_timeout_seconds: Seconds = 120.0
    idle_unload_seconds: Seconds | None = None
    preload: bool = False
    remote: RemoteServer | None = None
    remote_name: str | None = None
    ray: Replicas | None = None

    @property
    def request_places(self) -> int:
        return self.max_concurrent_requests or max(DEFAULT_PLACES, self.max_batch_size or 0)

    @property
    def precision(self) -> Precision:
        dtype: Dtype
        match self.dtype:
            case "float":
                dtype = "float32"
            case "half":
                dtype = "float16"
            case _:
                dtype = self.dtype
        return Precision(
            dtype=dtype,
            quantize=self.quantize,
            device=self.device,
            kv_cache_dtype=self.kv_cache_dtype,
        )
