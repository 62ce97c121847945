"""The `[limits]` table: what one guest instance, and all of them together, may use."""

from wasmllm.config.schema import Count, Seconds, Table


class Limits(Table):
    request_timeout_seconds: Seconds = 120.0
    cron_timeout_seconds: Seconds = 3600.0
    instance_memory_mib: Count = 512
    host_memory_mib: Count = 128
    app_memory_mib: Count | None = None
    max_handles: Count = 4096
    request_body_mib: Count = 128
    response_body_mib: Count = 1024
    headers_kib: Count = 64
    log_kib: Count = 256
    database_mib: Count = 4096
    max_outbound_requests: Count = 32
    max_concurrent_requests: Count = 256
    shutdown_timeout_seconds: Seconds = 25.0
