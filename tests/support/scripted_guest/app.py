"""Runs its first argument as Python, so that one build serves every test."""

# Imported here, they are not compiled again in each run.
import math  # noqa: F401
import pickle  # noqa: F401
import sys
import time  # noqa: F401
import types

from wasmllm_sdk import command
from wasmllm_sdk._bindings.imports import spin_llm, spin_llm_unversioned  # noqa: F401


@command
def main():
    script = sys.modules["script"] = types.ModuleType("script")
    exec(sys.argv.pop(1), vars(script))
    return vars(script).get("main", lambda: None)()
