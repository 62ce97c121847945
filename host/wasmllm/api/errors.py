"""Failures, in the shape that OpenAI's clients expect."""

import logging
import math
from dataclasses import dataclass, field

from wasmllm.errors import ErrorKind, unexpected

log = logging.getLogger(__name__)

_BY_KIND = {
    ErrorKind.DENIED: (403, "permission_denied"),
    ErrorKind.UNKNOWN_MODEL: (404, "model_not_found"),
    ErrorKind.INVALID_INPUT: (400, "invalid_value"),
    ErrorKind.TOO_LONG: (400, "context_length_exceeded"),
    ErrorKind.UNSUPPORTED: (400, "unsupported_value"),
    ErrorKind.OVERLOADED: (503, "overloaded"),
    ErrorKind.QUOTA: (429, "rate_limit_exceeded"),
    ErrorKind.TIMED_OUT: (504, "timeout"),
    ErrorKind.RUNTIME: (500, "internal_error"),
}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    code: str
    message: str
    parameter: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        known = unexpected(error, log)
        headers = {}
        if known.retry_after is not None:
            headers["retry-after"] = str(math.ceil(known.retry_after))
        elif known.kind in (ErrorKind.QUOTA, ErrorKind.TIMED_OUT):
            headers["x-should-retry"] = "false"
        return ApiError(*_BY_KIND[known.kind], known.message, headers=headers)

    @property
    def body(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}
        return {"error": error}


def invalid(parameter: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"`{parameter}` {problem}", parameter)


def unsupported(parameter: str, remedy: str = "leave it out") -> ApiError:
    message = f"this server does not support `{parameter}` as given; {remedy}"
    return ApiError(400, "unsupported_parameter", message, parameter)
