"""Answering HTTP requests, and making them."""

from wasmllm_sdk.http._fetch import FetchError, fetch
from wasmllm_sdk.http._handler import handler, serve
from wasmllm_sdk.http._headers import Headers
from wasmllm_sdk.http._messages import HttpError, Request, Response
from wasmllm_sdk.http._responses import Event, EventResponse, FileResponse, JsonResponse

__all__ = [
    "Event",
    "EventResponse",
    "FetchError",
    "FileResponse",
    "Headers",
    "HttpError",
    "JsonResponse",
    "Request",
    "Response",
    "fetch",
    "handler",
    "serve",
]
