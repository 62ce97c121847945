"""wasi:http. Wasmtime's own cannot make an incoming request, and lets guests reach any host."""

from wasmllm.sandbox import Interface
from wasmllm.wasi.http import bodies, messages
from wasmllm.wasi.http.errors import HttpError
from wasmllm.wasi.http.fields import Fields
from wasmllm.wasi.http.outbound import FutureResponse, Network, Origin, Outbound

__all__ = [
    "HANDLE",
    "HANDLERS",
    "HANDLE_ASYNC",
    "HANDLE_WHOLE",
    "OUTGOING_HANDLER",
    "TYPES",
    "HttpError",
    "Network",
    "Origin",
    "Outbound",
]

HANDLE = ("wasi:http/incoming-handler@0.2.6", "handle")
HANDLE_ASYNC = ("wasi:http/handler@0.3.0", "handle")
HANDLE_WHOLE = ("fermyon:spin/inbound-http", "handle-request")
HANDLERS = (HANDLE, HANDLE_ASYNC, HANDLE_WHOLE)
"""What a guest may export to take requests. The first that it has is called."""

TYPES = Interface(
    "wasi:http/types@0.2.6",
    messages.Types,
    {
        "fields": Fields,
        "incoming-request": messages.IncomingRequest,
        "incoming-response": messages.IncomingResponse,
        "outgoing-request": messages.OutgoingRequest,
        "outgoing-response": messages.OutgoingResponse,
        "request-options": messages.RequestOptions,
        "incoming-body": bodies.IncomingBody,
        "outgoing-body": bodies.OutgoingBody,
        "future-trailers": bodies.FutureTrailers,
        "future-incoming-response": FutureResponse,
    },
)
OUTGOING_HANDLER = Interface(
    "wasi:http/outgoing-handler@0.2.6", Outbound, errors={HttpError: lambda error: error.code}
)
