"""Write WebAssembly guests for wasmllm in Python.

An app also has the modules `http`, `cron`, `key_value`, `sqlite`, `collection` and `variables`.
They are not imported here, since a command's world lacks their interfaces.
"""

from wasmllm_sdk import llm
from wasmllm_sdk._command import command

__all__ = ["command", "llm"]
