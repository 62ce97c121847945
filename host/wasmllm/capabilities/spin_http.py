"""Spin's own outbound interface, on the checks and limits of wasi:http."""

from dataclasses import dataclass

from wasmllm.sandbox import Guest, Interface, Record
from wasmllm.wasi.http import HttpError, Outbound

_ERRORS = {
    "HTTP-request-denied": "destination-not-allowed",
    "HTTP-request-URI-invalid": "invalid-url",
    "connection-limit-reached": "too-many-requests",
    "internal-error": "runtime-error",
}


@dataclass(frozen=True)
class SpinHttp:
    guest: Guest

    def send_request(self, request: Record) -> dict[str, object]:
        """As in Spin, `params` is not sent: a query belongs in the URI."""
        outbound: Outbound = self.guest.hosts[Outbound]
        headers = [(name, value.encode()) for name, value in request.headers]
        status, fields, body = outbound.fetch(
            request.method.upper(), request.uri, headers, request.body or b""
        )
        texts = [(name, value.decode(errors="replace")) for name, value in fields]
        return {"status": status, "headers": texts, "body": body}


INTERFACE = Interface(
    "fermyon:spin/http",
    SpinHttp,
    errors={HttpError: lambda error: _ERRORS.get(error.code.case, "request-error")},
)
