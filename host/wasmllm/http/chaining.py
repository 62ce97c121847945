"""Requests from a guest to its own app: to `self`, or to a component at NAME.spin.internal.

They come back through the listener, and so are admitted, limited and observed like any other. What
sets them apart is a signature after the name in their Host header, which no guest can see or set.
"""

import hmac
import secrets
from dataclasses import dataclass

MAX_DEPTH = 16
"""Each link of a chain holds a thread and an instance until the last one has answered."""


@dataclass(frozen=True)
class Link:
    host: str
    """As the guest wrote it."""
    label: str
    """Of the app that sent it."""
    depth: int


class Signer:
    def __init__(self) -> None:
        self._secret = secrets.token_hex(16).encode()

    def signature(self, label: str, depth: int) -> bytes:
        return f"~{label}~{depth}~".encode() + self._secret

    def verify(self, host_header: str) -> Link | None:
        """None for a client's request."""
        signed, _, secret = host_header.rpartition("~")
        if not hmac.compare_digest(secret.encode(), self._secret):
            return None
        host, label, depth = signed.rsplit("~", 2)
        return Link(host, label, int(depth))
