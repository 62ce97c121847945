"""Serves apps over HTTP, with a fresh guest for each request."""

from wasmllm.http.app import App, Handler, Route, StaticResponse
from wasmllm.http.host import Host, Observer

__all__ = ["App", "Handler", "Host", "Observer", "Route", "StaticResponse"]
