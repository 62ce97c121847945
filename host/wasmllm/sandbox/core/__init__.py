"""Runs guests on wasmtime's core API, with the canonical ABI done here, on their linear memory.

Wasmtime's C API has no streams or futures, cannot make a component of a module, and copies a
component's bytes one at a time. So a binary becomes a plan (module.py, component.py), which
program.py links to the same interfaces as every other guest.
"""

from wasmllm.sandbox.core.component import take_apart
from wasmllm.sandbox.core.memory import Memory
from wasmllm.sandbox.core.module import plan_module
from wasmllm.sandbox.core.plan import PREVIEW_1
from wasmllm.sandbox.core.program import CoreProgram
from wasmllm.sandbox.core.streams import Items, Pending, Stream

__all__ = [
    "PREVIEW_1",
    "CoreProgram",
    "Items",
    "Memory",
    "Pending",
    "Stream",
    "plan_module",
    "take_apart",
]
