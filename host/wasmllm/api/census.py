"""Counting a JSON body's values before it is parsed, since each costs far more than its bytes."""

from wasmllm.api.errors import ApiError

MAX_VALUES = 1 << 20
MAX_CONTAINERS = 1 << 18

SURELY_WITHIN_BYTES = MAX_CONTAINERS
"""No body of this size needs counting."""

_PIECE_BYTES = 1 << 18
_OTHER_BYTES = bytes(set(range(256)) - set(b'",:[{'))


def check_values(body: bytes) -> None:
    """In pieces, between which other threads get the GIL."""
    values = containers = 0
    in_string, escape = False, b""
    for start in range(0, len(body), _PIECE_BYTES):
        piece = (escape + body[start : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        signs = piece.replace(b'\\"', b"").translate(None, _OTHER_BYTES)
        parts = signs.replace(b'""', b"").split(b'"')
        marks = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        values += len(marks)
        containers += marks.count(b"[") + marks.count(b"{")
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            raise ApiError(
                413,
                "request_too_large",
                f"the body has over {MAX_VALUES} keys and values, or over {MAX_CONTAINERS} arrays "
                "and objects; split it",
            )
