"""Compiles, links and runs guests. No other package imports wasmtime."""

from wasmtime import Store
from wasmtime.component import Component, Linker

from wasmllm.errors import LimitExceeded
from wasmllm.sandbox.command import RUN, run_command
from wasmllm.sandbox.core import PREVIEW_1, Items, Memory, Pending, Stream
from wasmllm.sandbox.guest import Cancelled, Exit, Guest, Interrupted, TimedOut, Trap
from wasmllm.sandbox.interface import Interface
from wasmllm.sandbox.linking import attach, link
from wasmllm.sandbox.processor import SLICE_SECONDS
from wasmllm.sandbox.program import Instance, Program
from wasmllm.sandbox.runtime import Sandbox
from wasmllm.sandbox.spares import MAX_POOLS, Spares
from wasmllm.sandbox.values import Err, Ok, Record, Variant

__all__ = [
    "MAX_POOLS",
    "PREVIEW_1",
    "RUN",
    "SLICE_SECONDS",
    "Cancelled",
    "Component",
    "Err",
    "Exit",
    "Guest",
    "Instance",
    "Interface",
    "Interrupted",
    "Items",
    "LimitExceeded",
    "Linker",
    "Memory",
    "Ok",
    "Pending",
    "Program",
    "Record",
    "Sandbox",
    "Spares",
    "Store",
    "Stream",
    "TimedOut",
    "Trap",
    "Variant",
    "attach",
    "link",
    "run_command",
]
