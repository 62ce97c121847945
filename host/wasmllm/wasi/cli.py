"""wasi:cli for a guest that answers a request: no input, no terminal, and output in the log."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wasmllm.sandbox import Err, Exit, Guest, Interface, Items, Ok, Pending, Stream
from wasmllm.wasi.io import CHUNK_BYTES, InputStream, OutputStream

logger = logging.getLogger("wasmllm.guest")

_MIN_LINE_COST = 64
"""A log record costs the host more than its text, or empty lines would be free."""


class _Log:
    """Logs whole lines under the guest's name, until `limits.log_kib` is spent."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._left = guest.limits.log_kib << 10
        self._unfinished = {"stdout": bytearray(), "stderr": bytearray()}

    def write(self, stream: str, data: bytes) -> None:
        if self._left < 0:
            return
        line = self._unfinished[stream]
        *endings, rest = data.split(b"\n")
        for ending in endings:
            line += ending
            self._emit(stream)
            if self._left < 0:
                return
            self._guest.pace()
        line += rest
        if len(line) > self._left:
            self._emit(stream)

    def end_request(self) -> None:
        for stream, line in self._unfinished.items():
            if line and self._left >= 0:
                self._emit(stream)
            line.clear()
        self._left = self._guest.limits.log_kib << 10

    def _emit(self, stream: str) -> None:
        line, name = self._unfinished[stream], self._guest.name
        text = line[: self._left].removesuffix(b"\r").decode(errors="backslashreplace")
        logger.info("[%s] %s", name, text, extra={"fields": {"guest": name, "stream": stream}})
        self._left -= max(len(line), _MIN_LINE_COST)
        line.clear()
        if self._left < 0:
            logger.warning(
                "%s has used up `limits.log_kib`; the rest of its output is dropped", name
            )


class _LogStream(OutputStream):
    outlast_requests = True

    def __init__(self, guest: Guest, log: _Log, name: str) -> None:
        super().__init__(guest)
        self._log = log
        self._name = name

    def room(self) -> int:
        return CHUNK_BYTES

    def put(self, data: bytes) -> None:
        self._log.write(self._name, data)


class _NoInput(InputStream):
    outlast_requests = True


@dataclass(frozen=True)
class Invocation:
    """A trigger provides this to a guest that takes its request as a command would."""

    arguments: Sequence[str]
    environment: Mapping[str, str]
    stdin: InputStream
    stdout: OutputStream


class Cli:
    def __init__(self, guest: Guest, environment: Mapping[str, str]) -> None:
        self._guest = guest
        self._environment = environment
        self._log = _Log(guest)

    def get_environment(self) -> list[tuple[str, str]]:
        """What the operator set stands, whatever a request says."""
        invoked = self._invocation.environment if self._invocation else {}
        return list({**invoked, **self._environment}.items())

    def get_arguments(self) -> list[str]:
        return list(self._invocation.arguments) if self._invocation else []

    def initial_cwd(self) -> None:
        return None

    get_initial_cwd = initial_cwd

    def exit(self, status: Ok | Err) -> None:
        raise Exit(int(isinstance(status, Err)))

    def exit_with_code(self, code: int) -> None:
        raise Exit(code)

    def get_stdin(self) -> InputStream:
        return self._invocation.stdin if self._invocation else _NoInput(self._guest)

    def get_stdout(self) -> OutputStream:
        invocation = self._invocation
        return invocation.stdout if invocation else _LogStream(self._guest, self._log, "stdout")

    def get_stderr(self) -> OutputStream:
        return _LogStream(self._guest, self._log, "stderr")

    def get_terminal_stdin(self) -> None:
        return None

    get_terminal_stdout = get_terminal_stderr = get_terminal_stdin

    def close(self) -> None:
        self._log.end_request()

    end_request = close

    def read_via_stream(self) -> tuple[Items, Pending]:
        return Items(b""), Pending()

    @property
    def _invocation(self) -> Invocation | None:
        return self._guest.hosts.get(Invocation)


class _Drain:
    """Takes a stream of WASI 0.3 to the log."""

    abandoned = ended = False

    def __init__(self, output: OutputStream, data: Stream) -> None:
        self.room, self.put = output.room, output.put
        data.forward(self)

    def finish(self, complete: bool) -> None:
        self.ended = True


@dataclass(frozen=True)
class Stdout:
    cli: Cli

    def write_via_stream(self, data: Stream) -> Pending:
        drain = _Drain(self._output(), data)
        return Pending(lambda: drain.ended)

    def _output(self) -> OutputStream:
        return self.cli.get_stdout()


class Stderr(Stdout):
    def _output(self) -> OutputStream:
        return self.cli.get_stderr()


_NAMES = (
    *("environment", "exit", "stdin", "terminal-input", "terminal-output"),
    *("terminal-stdin", "terminal-stdout", "terminal-stderr"),
)
INTERFACES = (
    *(Interface(f"wasi:cli/{name}@0.2.6", Cli) for name in (*_NAMES, "stdout", "stderr")),
    *(Interface(f"wasi:cli/{name}@0.3.0", Cli) for name in _NAMES),
    Interface("wasi:cli/stdout@0.3.0", Stdout),
    Interface("wasi:cli/stderr@0.3.0", Stderr),
)
