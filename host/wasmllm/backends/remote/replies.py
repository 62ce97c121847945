"""Reading what a server sends, in bounded memory, and telling what is wrong with it."""

import codecs
import email.utils
import math
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec
import numpy as np
from httpx_sse import EventSource
from numpy.typing import NDArray

from wasmllm.errors import ErrorKind

T = TypeVar("T")

_BY_STATUS = {
    400: ErrorKind.INVALID_INPUT,
    408: ErrorKind.TIMED_OUT,
    413: ErrorKind.TOO_LONG,
    422: ErrorKind.INVALID_INPUT,
    429: ErrorKind.QUOTA,
    501: ErrorKind.UNSUPPORTED,
    503: ErrorKind.OVERLOADED,
    504: ErrorKind.TIMED_OUT,
}
_BY_CODE = {
    "context_length_exceeded": ErrorKind.TOO_LONG,
    "exceed_context_size_error": ErrorKind.TOO_LONG,
    "model_not_found": ErrorKind.UNKNOWN_MODEL,
    "NotFoundError": ErrorKind.UNKNOWN_MODEL,
    "unsupported_parameter": ErrorKind.UNSUPPORTED,
    "unsupported_value": ErrorKind.UNSUPPORTED,
}
_TOO_LONG = re.compile(
    # vLLM, OpenAI, TGI and Ollama have no code for these.
    r"maximum (context|model) length|cannot be greater than max_(model_len|total_tokens)"
    r"|max_(completion_)?tokens'? is too large|`inputs` (tokens \+|must have less)"
    r"|exceeds the context length"
)
_PASSING = (408, 429, 500, 502, 503, 504)
_ASK_THE_OPERATOR = "see that server's log"
_EVENTS_AS_BYTES = {"content-type": "text/event-stream; charset=latin-1"}
"""So that `decode` refuses broken UTF-8, which httpx would replace."""


class Fault(Exception):
    """What a server did, to follow "the server of this model". `quote` is its own text."""

    def __init__(
        self,
        deed: str,
        remedy: str = _ASK_THE_OPERATOR,
        kind: ErrorKind = ErrorKind.RUNTIME,
        *,
        quote: str = "",
        parameter: str = "",
        passing: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(deed)
        self.deed, self.remedy, self.kind, self.quote = deed, remedy, kind, quote
        self.parameter = parameter
        """The one that the server objects to, if it says."""
        self.passing = passing
        """Whether the same request may well succeed later."""
        self.retry_after = retry_after


class _Complaint(NamedTuple):
    message: str = ""
    kind: ErrorKind | None = None
    parameter: str = ""


class Reply:
    def __init__(self, pieces: AsyncIterator[bytes], content_type: str, limit_mib: int) -> None:
        self._pieces = pieces
        self._limit_mib = limit_mib
        self.is_stream = content_type.lower().startswith("text/event-stream")

    async def body(self) -> bytes:
        return b"".join([piece async for piece in self._bounded()])

    async def events(self) -> AsyncIterator[bytes]:
        """The data of each server-sent event."""
        response = httpx.Response(200, headers=_EVENTS_AS_BYTES, content=self._prepared())
        async for event in EventSource(response).aiter_sse():
            if event.data:
                yield event.data.encode("latin-1")

    async def _prepared(self) -> AsyncIterator[bytes]:
        """httpx-sse loses the line after a BOM, and holds one that ends in CR until more comes."""
        decoder, after_return = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), False
        async for piece in self._bounded():
            text = decoder.decode(piece.removeprefix(b"\n") if after_return else piece)
            after_return = text.endswith("\r")
            yield text.encode(errors="surrogateescape") + b"\n" * after_return

    async def _bounded(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._pieces:
            if (size := size + len(piece)) > self._limit_mib << 20:
                raise Fault(
                    f"sent more than {self._limit_mib} MiB",
                    "ask for less, or raise `max_reply_mib`",
                )
            if piece:
                yield piece


def decode(data: bytes, kind: type[T]) -> T:
    """Whatever the content type says: one public server labels its JSON as HTML."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if _error_in(data):
            raise reported(data) from None
        is_page = data.lstrip().startswith(b"<")
        raise Fault(
            "sent a web page in place of an answer" if is_page else "sent an unreadable answer",
            "check `url` and `api_type`",
            quote="" if is_page else str(error),
        ) from None


def reported(data: bytes) -> Fault:
    """An error in a reply that began well."""
    message, kind, _ = _error_in(data) or _Complaint()
    return Fault("reported an error", kind=kind or ErrorKind.RUNTIME, quote=message)


def refusal(status: int, headers: Mapping[str, str], body: bytes) -> Fault:
    deed = f"answered HTTP {status}"
    if status in (401, 403):
        # Never quoted: servers repeat a wrong key, whole or in part.
        return Fault(f"refused this host's credentials (HTTP {status})", "check `auth_token`")
    message, kind, parameter = _error_in(body) or _Complaint()
    kind = kind or _BY_STATUS.get(status, ErrorKind.RUNTIME)
    passing = status in _PASSING and headers.get("x-should-retry") != "false"
    if passing:
        remedy = "try again later"
    elif status < 400 or status in (404, 405):
        remedy = "check `url`, `api_type` and the model's `remote_name`"
    else:
        remedy = "change the request" if status < 500 else _ASK_THE_OPERATOR
    wait = _seconds_until(headers.get("retry-after", ""))
    return Fault(
        deed, remedy, kind, quote=message, parameter=parameter, passing=passing, retry_after=wait
    )


def matrix(rows: Sequence[Sequence[float]], count: int) -> NDArray[np.float32]:
    if len(rows) != count or len({len(row) for row in rows}) > 1:
        raise Fault(f"did not send {count} vectors of one length for {count} texts")
    return np.array(rows, np.float32).reshape(count, len(rows[0]) if rows else 0)


def _error_in(body: bytes) -> _Complaint | None:
    """OpenAI nests the message under `error`, and TGI puts it there as a string."""
    try:
        document: Any = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    match document:
        case {"error": {"message": str(message)} as error} | ({"message": str(message)} as error):
            codes = (str(error.get(key)) for key in ("code", "type"))
            kind = next(filter(None, map(_BY_CODE.get, codes)), _by_wording(message))
            return _Complaint(message, kind, str(error.get("param") or ""))
        case {"error": str(message)} | {"detail": str(message)}:
            return _Complaint(message, _by_wording(message))
    return None


def _by_wording(message: str) -> ErrorKind | None:
    return ErrorKind.TOO_LONG if _TOO_LONG.search(message) else None


def _seconds_until(retry_after: str) -> float | None:
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(0.0, seconds) if math.isfinite(seconds) else None
