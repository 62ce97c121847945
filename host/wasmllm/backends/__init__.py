"""Where models run: local worker processes, remote servers or Ray Serve."""

from wasmllm.backends.gate import Gate
from wasmllm.backends.local import LocalBackend
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.inference import Backend


def open_backend(config: RuntimeConfig) -> Backend:
    """The back end that the config describes. Models load on first use, unless preloaded."""
    return Gate(LocalBackend(config, config.tables.llm_compute.memory_budget_mib), config)
