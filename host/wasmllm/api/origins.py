"""The web pages that may call the server."""

import re
from collections.abc import Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from wasmllm.errors import ConfigError

_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:.]+\])(?::(\d{1,5}))?/?", re.ASCII)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class Origins:
    def __init__(self, written: Iterable[str]) -> None:
        self._allowed = frozenset(map(_as_browsers_send_it, written))

    @property
    def allows_any(self) -> bool:
        return "*" in self._allowed

    def allows(self, origin: bytes) -> bool:
        return self.allows_any or origin.decode("latin-1") in self._allowed

    def around(self, app: ASGIApp) -> ASGIApp:
        """Outermost, since a browser asks for leave without the page's key."""
        if not self._allowed:
            return app
        return CORSMiddleware(
            app,
            allow_origins=self._allowed,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # Each client library adds headers of its own.
            allow_private_network=True,
            expose_headers=("retry-after", "x-should-retry"),
        )


def _as_browsers_send_it(origin: str) -> str:
    if origin == "*":
        return origin
    if not (found := _ORIGIN.fullmatch(origin.lower())):
        raise ConfigError(
            f"--cors-origin {origin!r} is not an origin; give a scheme and a host in ASCII, with "
            "no path or pattern, as in http://localhost:5173"
        )
    scheme, host, port = found.groups()
    is_implied = port is None or port == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_implied else f"{scheme}://{host}:{port}"
