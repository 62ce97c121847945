"""Write WebAssembly guests for wasmllm in Python."""

from wasmllm_sdk import llm
from wasmllm_sdk._command import command

__all__ = ["command", "llm"]
