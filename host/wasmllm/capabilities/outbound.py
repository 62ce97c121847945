"""Outbound requests: wasi:http's, and Spin's own interface on the same checks and limits."""

from dataclasses import dataclass

from wasmllm.capabilities import AppContext, Capability, Grants, Prepare
from wasmllm.sandbox import Guest, Interface, Record
from wasmllm.wasi.http import OUTGOING_HANDLER, HttpError, Network, Outbound

_ERRORS = {
    "HTTP-request-denied": "destination-not-allowed",
    "HTTP-request-URI-invalid": "invalid-url",
    "connection-limit-reached": "too-many-requests",
    "internal-error": "runtime-error",
}


@dataclass(frozen=True)
class SpinHttp:
    outbound: Outbound

    def send_request(self, request: Record) -> dict[str, object]:
        """As in Spin, `params` is not sent: a query belongs in the URI."""
        headers = [(name, value.encode()) for name, value in request.headers]
        status, fields, body = self.outbound.fetch(
            request.method.upper(), request.uri, headers, request.body or b""
        )
        texts = [(name, value.decode(errors="replace")) for name, value in fields]
        return {"status": status, "headers": texts, "body": body}


def _configure(app: AppContext) -> Prepare:
    network = Network(app.resources)

    def prepare(guest: Guest, grants: Grants) -> None:
        outbound = guest.provide(Outbound(guest, network, grants.allows, grants.allows_self))
        guest.provide(SpinHttp(outbound))

    return prepare


_SPIN = Interface(
    "fermyon:spin/http",
    SpinHttp,
    errors={HttpError: lambda error: _ERRORS.get(error.code.case, "request-error")},
)
CAPABILITY = Capability((OUTGOING_HANDLER, _SPIN), _configure)
