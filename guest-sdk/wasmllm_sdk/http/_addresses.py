"""The two ends of a request, which WSGI and ASGI name by host and port."""

from wasmllm_sdk.http._messages import Request, split_url


def server_of(request: Request) -> tuple[str, int]:
    scheme, authority, _ = split_url(request.url)
    return _split(authority or "localhost", 443 if scheme == "https" else 80)


def client_of(request: Request) -> tuple[str, int] | None:
    address = request.headers.get("spin-client-addr")
    return _split(address, 0) if address else None


def _split(authority: str, usual_port: int) -> tuple[str, int]:
    host, colon, port = authority.rpartition(":")
    if colon and port.isdecimal() and len(port) <= 5:
        return host.strip("[]"), int(port)
    return authority.strip("[]"), usual_port
