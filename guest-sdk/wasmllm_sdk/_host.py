"""What the capabilities share on their way to the host."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from wasmllm_sdk._bindings import Err

P = ParamSpec("P")
T = TypeVar("T")


def translating(
    to_exception: Callable[[Any], Exception], fake: str
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that turns the bindings' failures into ours. `fake` is the stand-in to name."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def translated(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except Err as failure:
                raise to_exception(failure.value) from None
            except NotImplementedError:
                raise RuntimeError(
                    "only a guest can call the host; build it with `wasmllm build`, or test it "
                    f"inside `with wasmllm_sdk.testing.{fake}():`"
                ) from None

        return translated

    return decorate


def text(value: object, name: str) -> str:
    """The bindings abort the guest on any other type, and on half of a surrogate pair."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not value.isascii():
        value.encode()
    return value


def data(value: object, name: str) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"{name} must be a string or bytes, not {type(value).__name__}")


def signed(value: object, name: str) -> int:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if not -(1 << 63) <= value < 1 << 63:
        raise OverflowError(f"{name} does not fit in 64 bits")
    return int(value)
