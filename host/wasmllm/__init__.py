"""LLM inference and embeddings for sandboxed WebAssembly components."""

from typing import TYPE_CHECKING

from wasmllm.errors import ComponentError, ConfigError, WasmllmError

if TYPE_CHECKING:
    from wasmllm.plugin import LlmPlugin
else:

    def __getattr__(name: str) -> object:
        # On demand: workers import this package too, and have no use for wasmtime.
        if name == "LlmPlugin":
            from wasmllm.plugin import LlmPlugin

            return LlmPlugin
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["ComponentError", "ConfigError", "LlmPlugin", "WasmllmError"]
