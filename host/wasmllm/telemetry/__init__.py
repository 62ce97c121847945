"""What an operator sees of a running host: metrics, traces, health and status."""

from wasmllm.telemetry.service import Service, open_service

__all__ = ["Service", "open_service"]
