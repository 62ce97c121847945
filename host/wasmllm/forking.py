"""Processes for hostile input. A small parent forks them, which is quick and shares its memory.

Each has a channel, and a lifeline: it ends the moment that the other end is closed, or its holder
dies. The parent starts from this module, so it imports nothing heavy.
"""

import fcntl
import gc
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

_ENDING_SECONDS = 10
_INHERITED = ("PYTHON", "LD_", "DYLD_", "LANG", "LC_", "HOME", "TZ", "TMPDIR", "SQLITE_TMPDIR")
"""The starts of the variables that the parent gets. Our others may hold secrets."""


class Forker:
    """Our end of a parent: a module that calls `serve_forks`. It starts when first needed."""

    def __init__(
        self, module: str, arguments: Sequence[object] = (), stdin: Callable[[], bytes] = bytes
    ) -> None:
        self._command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        self._stdin = stdin
        self._lock = threading.Lock()
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def process_id(self) -> int | None:
        """The parent's, once it has started. It never waits."""
        return parent[0].pid if (parent := self._parent) else None

    def start(self) -> None:
        """Ahead of a `fork`, so that the caller can do other things while the parent loads."""
        with self._lock:
            self._control()

    def fork(self) -> tuple[socket.socket, socket.socket]:
        """A new process's channel and lifeline. Raises `OSError`."""
        with self._lock, ExitStack() as ours, ExitStack() as theirs:
            control, ends, descriptors = self._control(), [], []
            for _ in range(2):
                near, far = socket.socketpair()
                ends.append(ours.enter_context(near))
                descriptors.append(theirs.enter_context(far).fileno())
            socket.send_fds(control, [b"\0"], descriptors)
            ours.pop_all()
            return ends[0], ends[1]

    def close(self) -> None:
        """After every lifeline has been closed. The processes have ended on return."""
        with self._lock:
            if self._parent:
                process, control = self._parent
                self._parent = None
                control.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_ENDING_SECONDS)
                process.kill()
                process.wait()

    def _control(self) -> socket.socket:
        if self._parent is None or self._parent[0].poll() is not None:
            if self._parent:
                self._parent[1].close()
            self._parent = self._spawn()
        return self._parent[1]

    def _spawn(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        given = self._stdin()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env={key: text for key, text in os.environ.items() if key.startswith(_INHERITED)}
                # A process that forks must have no threads.
                | {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )
            assert process.stdin is not None
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(given)
            return process, ours.dup()


def serve_forks(work: Callable[[socket.socket], None]) -> None:
    """The parent's loop. It returns once the `Forker` has closed, and all its processes ended."""
    # Requests in flight outlast a signal to the host's whole group. Nobody collects a process.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # A collection would touch, and so copy, every page that the processes share.
    control = socket.socket(fileno=int(sys.argv[-1]))
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        channel, lifeline = (socket.socket(fileno=each) for each in descriptors)
        # If there is no room for a process, the other end finds these closed.
        with channel, lifeline, suppress(OSError):
            if os.fork() == 0:
                try:
                    control.close()
                    _end_with(lifeline)
                    with suppress(EOFError, ConnectionError):
                        work(channel)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
    with suppress(ChildProcessError):
        os.wait()  # For all of them, since they are not collected.


def limit_data(most_bytes: int) -> None:
    """On Linux, an allocation that would take this process's own memory beyond it fails."""
    with suppress(ValueError, OSError, OverflowError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))


def _end_with(lifeline: socket.socket) -> None:
    def watch() -> None:
        with suppress(OSError):
            select.select([lifeline], [], [])  # A reader that waits would keep the signal away.
        os._exit(0)

    # The thread needs the GIL, which a library may hold for good. On Linux, SIGIO kills without.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()
