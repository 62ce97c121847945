"""Compiles, links and runs guests. No other package imports wasmtime."""

from wasmtime import Store
from wasmtime.component import Component, Linker

from wasmllm.sandbox.command import run_command
from wasmllm.sandbox.guest import Cancelled, Exit, Guest, Interrupted, LimitExceeded, TimedOut
from wasmllm.sandbox.interface import Interface
from wasmllm.sandbox.linking import attach, link
from wasmllm.sandbox.runtime import Instance, Program, Sandbox, Trap
from wasmllm.sandbox.spares import Spares
from wasmllm.sandbox.values import Err, Ok, Record, Variant

__all__ = [
    "Cancelled",
    "Component",
    "Err",
    "Exit",
    "Guest",
    "Instance",
    "Interface",
    "Interrupted",
    "LimitExceeded",
    "Linker",
    "Ok",
    "Program",
    "Record",
    "Sandbox",
    "Spares",
    "Store",
    "TimedOut",
    "Trap",
    "Variant",
    "attach",
    "link",
    "run_command",
]
