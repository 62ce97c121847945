"""Preview 1's numbers for the errors that wasi:filesystem names."""

import functools
from collections.abc import Callable

from wasmllm.sandbox import Err
from wasmllm.wasi.filesystem import error_code

ERRNO = {
    "access": 2,
    "bad-descriptor": 8,
    "illegal-byte-sequence": 25,
    "invalid": 28,
    "io": 29,
    "is-directory": 31,
    "name-too-long": 37,
    "no-entry": 44,
    "not-directory": 54,
    "not-socket": 57,
    "unsupported": 58,
    "not-permitted": 63,
    "closed": 64,
    "read-only": 69,
    "invalid-seek": 70,
}


def errno(function: Callable[..., None]) -> Callable[..., int]:
    @functools.wraps(function)
    def numbered(*arguments: object) -> int:
        try:
            function(*arguments)
        except Err as error:
            return ERRNO[error.value if isinstance(error.value, str) else "io"]
        except OSError as error:
            return ERRNO[error_code(error)]
        return 0

    return numbered
