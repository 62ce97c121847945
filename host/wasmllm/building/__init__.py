"""Turning a Python file into a component, with componentize-py and the SDK."""

from wasmllm.building.component import build_guest, sdk_directory

__all__ = ["build_guest", "sdk_directory"]
