"""Guests that run once, as `wasi:cli/run`."""

import sys
from collections.abc import Callable
from typing import TypeVar

from wasmllm_sdk._bindings import Err
from wasmllm_sdk.llm import LlmError

Main = TypeVar("Main", bound=Callable[[], int | None])


def command(main: Main) -> Main:
    """Make `main` what `wasmllm run` runs. It stays an ordinary function, for tests.

    Its arguments are in `sys.argv`. WASI tells only success from failure, so the exit code is 1 if
    it raises, returns or exits with anything but None or 0.
    """

    class Run:
        def run(self) -> None:
            if not _succeeds(main):
                raise Err(None)

    # componentize-py looks for the export under this name, in the app's module.
    vars(sys.modules[main.__module__])["Run"] = Run
    return main


def _succeeds(main: Callable[[], int | None]) -> bool:
    try:
        return not main()
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        return not stop.code
    except LlmError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        pass  # Whoever read the output has seen enough, as `head` does.
    except BaseException as error:
        # Left to escape, it would reach the host as a bare trap.
        sys.excepthook(type(error), error, error.__traceback__)
    return False
