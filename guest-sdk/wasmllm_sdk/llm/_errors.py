"""The host's errors, as exceptions."""

from wasmllm_sdk import _host
from wasmllm_sdk._bindings.imports.llm_types import Error, ErrorKind


class LlmError(Exception):
    """A call on a model failed. Raised as it is when no subclass fits, as for a broken model."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds after which the same call may succeed, where the host knows."""


class DeniedError(LlmError):
    """The model was not granted to this guest."""


class UnknownModelError(LlmError):
    """The host has no model of that name."""


class InvalidInputError(LlmError):
    """A prompt or an option makes no sense."""


class TooLongError(LlmError):
    """A text is over a limit, which the message states."""


class UnsupportedError(LlmError):
    """This model, or the server that runs it, cannot do what was asked."""


class OverloadedError(LlmError):
    """The model's queue is full. Try again later."""


class QuotaError(LlmError):
    """The tenant or this instance has used its allowance."""


class TimedOutError(LlmError):
    """The call's `timeout` passed, or a remote server's."""


_BY_KIND: dict[ErrorKind, type[LlmError]] = {
    ErrorKind.DENIED: DeniedError,
    ErrorKind.UNKNOWN_MODEL: UnknownModelError,
    ErrorKind.INVALID_INPUT: InvalidInputError,
    ErrorKind.TOO_LONG: TooLongError,
    ErrorKind.UNSUPPORTED: UnsupportedError,
    ErrorKind.OVERLOADED: OverloadedError,
    ErrorKind.QUOTA: QuotaError,
    ErrorKind.TIMED_OUT: TimedOutError,
    ErrorKind.RUNTIME: LlmError,
}


def _exception(error: Error) -> LlmError:
    with error:
        return _BY_KIND[error.kind()](error.message(), error.retry_after())


calls_host = _host.translating(_exception, "FakeLlm")
