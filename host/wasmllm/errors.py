"""The one exception tree. Every message names the cause and the remedy."""

import logging
from enum import StrEnum


class WasmllmError(Exception):
    """A failure that a user can understand and mend; shown without a traceback."""


class ConfigError(WasmllmError):
    """A runtime config, manifest or flag is wrong."""


class ComponentError(WasmllmError):
    """A guest could not be built, loaded or run."""


class LimitExceeded(ComponentError):
    """A guest asked for more than `[limits]` allows."""


class ModelError(WasmllmError):
    """A model directory is missing, incomplete or cannot be run as configured."""


class ErrorKind(StrEnum):
    """Why a call on a model failed, in terms that the caller can act on."""

    DENIED = "denied"
    UNKNOWN_MODEL = "unknown-model"
    INVALID_INPUT = "invalid-input"
    TOO_LONG = "too-long"
    UNSUPPORTED = "unsupported"
    OVERLOADED = "overloaded"
    QUOTA = "quota"
    TIMED_OUT = "timed-out"
    RUNTIME = "runtime"


class InferenceError(WasmllmError):
    """One call on a model failed. The message may be shown to the guest that made the call."""

    def __init__(self, kind: ErrorKind, message: str, retry_after: float | None = None) -> None:
        super().__init__(kind, message, retry_after)
        self.kind = kind
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message


def unexpected(error: BaseException, log: logging.Logger) -> InferenceError:
    """What to tell a caller of any exception. The details of a foreign one go to the log alone."""
    if isinstance(error, InferenceError):
        answer = error
    else:
        log.error("a request failed", exc_info=error)
        message = f"the request failed with {type(error).__name__}; see the host's log"
        answer = InferenceError(ErrorKind.RUNTIME, message)
    # Its frames would keep all that the request held, in a cycle, until the collector came by.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return answer
