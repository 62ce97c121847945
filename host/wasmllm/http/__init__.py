"""Serves apps over HTTP, with a fresh guest for each request."""

from wasmllm.http.app import App, Handler, Route, StaticResponse
from wasmllm.http.exchange import Visit
from wasmllm.http.host import Host, Observer
from wasmllm.http.server import listen, serve, url_of

__all__ = [
    "App",
    "Handler",
    "Host",
    "Observer",
    "Route",
    "StaticResponse",
    "Visit",
    "listen",
    "serve",
    "url_of",
]
