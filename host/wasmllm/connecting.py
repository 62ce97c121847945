"""Closes the socket of an httpx request that is cancelled while it connects.

In a TLS handshake, httpcore leaves it to the collector. Just as the connection is made, it keeps it
in its pool for good, neither idle nor in use.
"""

from typing import Any

import anyio


class HandshakeGuard:
    """One request's `trace` extension."""

    _stream: Any = None

    async def __call__(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self._stream = details["return_value"]
            try:
                # Nothing yields between here and where the pool takes charge of the socket.
                await anyio.lowlevel.checkpoint_if_cancelled()
            except anyio.get_cancelled_exc_class():
                await self._stream.aclose()
                raise
        elif event.endswith(".start_tls.failed") and self._stream:
            await self._stream.aclose()
