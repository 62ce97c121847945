"""Closes the socket of an httpx request that is cancelled in its TLS handshake.

httpcore would leave it open until Python's collector came by.
"""

from typing import Any

import anyio


class HandshakeGuard:
    """One request's `trace` extension."""

    _stream: Any = None

    async def __call__(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(".connect_tcp.complete"):
            self._stream = details["return_value"]
        elif event.endswith(".start_tls.failed") and self._stream:
            with anyio.CancelScope(shield=True):
                await self._stream.aclose()
