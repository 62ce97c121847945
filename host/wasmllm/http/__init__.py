"""The HTTP trigger: routes each request to a fresh instance of an app's component."""

from wasmllm.http.routing import Router
from wasmllm.http.trigger import Trigger

__all__ = ["Router", "Trigger"]
