"""Runs a `wasi:cli/run` component, or a command of preview 1, as a process would run."""

import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

from wasmllm.errors import ComponentError
from wasmllm.sandbox.guest import Exit, Guest
from wasmllm.sandbox.interface import Interface
from wasmllm.sandbox.program import Process
from wasmllm.sandbox.runtime import Sandbox
from wasmllm.sandbox.values import Err

RUN = ("wasi:cli/run@0.2.6", "run")
_GRACE_SECONDS = 0.5


def run_command(
    path: Path,
    interfaces: Iterable[Interface],
    guest: Guest,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> int:
    """Run with the host's stdio and return the exit code; `guest` is closed afterwards.

    Python handles signals only on the main thread, and only between bytecodes, so compiling and
    running happen on another one.
    """
    process = Process([path.name, *arguments], environment or {})
    outcome: Future[int] = Future()

    def work() -> None:
        # Here, or on a thread started from here, Ctrl-C would not end the main thread's wait.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            outcome.set_result(_run(path, interfaces, guest, process))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="wasmllm-guest", daemon=True).start()
    try:
        return outcome.result()
    except KeyboardInterrupt:
        guest.cancel("it was interrupted")
        # The compiler, and a guest that sleeps or reads stdin, cannot be stopped: leave them.
        wait([outcome], _GRACE_SECONDS)
        raise


def _run(path: Path, interfaces: Iterable[Interface], guest: Guest, process: Process) -> int:
    try:
        with Sandbox() as sandbox:
            program = sandbox.load(path, interfaces, system_wasi=True)
            program.require(*RUN)
            try:
                with program.instantiate(guest, process) as instance:
                    return int(isinstance(instance.call(*RUN), Err))
            except Exit as stop:
                return stop.code
            except ComponentError as error:
                raise ComponentError(f"{path} stopped: {error}") from None
    finally:
        guest.close()
