"""The `[limits]` table: what one guest instance may use."""

from wasmllm.config.schema import Count, Seconds, Table


class Limits(Table):
    request_timeout_seconds: Seconds = 120.0
    instance_memory_mib: Count = 512
