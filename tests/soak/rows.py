"""How one of A's inputs is written down, and the clients that send it."""

import socket
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from tests.soak.hosts import APP_MIB, INSTANCE_MIB, Host, Request, receive, request, send

MEMORY_LIMIT, APP_LIMIT = r"limits\.host_memory_mib", r"guests of greedy .*limits\.app_memory_mib"
DISK_LIMIT, HANDLE_LIMIT = r"limits\.database_mib", r"limits\.max_handles"
APP_AND_RUNNING_MIB = APP_MIB + 3 * INSTANCE_MIB
"""Less than the formula allows: all that an app may hold, and three guests yet to be weighed."""
TASK_LIMIT = r"more than one request may take: \d+ s of a core"
TEXT_LIMIT = rf"{TASK_LIMIT}|max_input_tokens|(?:has over|context holds) \d+ tokens"
"""Which of them a long text meets first depends on the tokenizer."""

STORY = "The ferry left the harbour at seven, and the town behind it was still asleep. "
NUMBERS = "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n)"

_BRIEF_COUNT = 4
_SDK = """
import json, time
from wasmllm_sdk._bindings.imports import *
globals().update(vars(call))
result = "ok"
try:
{}
except Exception as error:
    if isinstance(getattr(error, "value", None), llm_types.Error):
        error = RuntimeError(error.value.message())
    result = http.Response(f"{{type(error).__name__}}: {{error}}", status=400)
"""
_WASI = """
import os, sys, time
globals().update(vars(type(call)))
upstream = os.environ["UPSTREAM"].removeprefix("http://")
try:
{}
except Exception as error:
    call.respond(f"{{type(error).__name__}}: {{error}}".encode(), 400)
"""
_WASI_3 = """
try:
{}
except Exception as error:
    result = response(streamed([f"{{type(error).__name__}}: {{error}}".encode()]))
    result.set_status_code(400)
"""


def sdk(source, body=b"", headers=None):
    """Runs Python beside the SDK's modules and its bindings. An exception is the answer, a 400."""
    return _script("/sdk/", _SDK, source, body, headers)


def wasi(source, body=b"", headers=None):
    """Likewise, in the guest that has WASI's own calls."""
    return _script("/wasi/", _WASI, source, body, headers)


def wasi_3(source):
    """Likewise, with `await`, in the guest that has WASI 0.3 and Spin's async interfaces."""
    return _script("/async/", _WASI_3, source, b"", None)


def _script(path, frame, source, body, headers):
    script = frame.format(textwrap.indent(textwrap.dedent(source), "    "))
    return request(path, body, {"x-script": quote(script)} | (headers or {}))


@dataclass(frozen=True)
class Row:
    name: str
    request: Request | Callable[[], Request]
    """A function, if it is dear to make."""
    refusal: str | None = None
    """What each answer must say; or, since clients never see a guest's failure, the log."""
    count: int = 1
    """Of clients. Without `answers`, `make test` has no more than four."""
    answers: int | None = None
    """How many of them wait for an answer before A hangs up. By default, all."""
    reads: bool = True
    seconds: float = 2
    """How long a refusal may take. It is more only if the limit is met by working up to it."""
    mib: int = 400
    """How far the host and its processes may grow."""
    is_long: bool = False
    """It takes seconds, so only `make soak` has it."""
    bystander: str = "bystander"
    before: Callable[[Host], None] | None = None
    raises: str | None = None
    """A metric that shows that the input had its effect."""


Long = partial(Row, is_long=True)
Held = partial(Row, answers=0)
"""It would go on for minutes or for ever, so A hangs up on it."""
LongHeld = partial(Held, is_long=True)


def hoard(name, asked, each_mib):
    """Three times as many guests as fit, of which the rest must be refused."""
    fitting = APP_MIB // each_mib
    return Row(name, asked, APP_LIMIT, 3 * fitting, 2 * fitting, mib=APP_AND_RUNNING_MIB)


class Clients:
    """A's side of a row. Each asks again when it has its answer, unless it `is_brief`."""

    def __init__(self, host, row, is_brief):
        self._host, self._row, self._is_brief = host, row, is_brief
        self._request = row.request() if callable(row.request) else row.request
        count = min(row.count, _BRIEF_COUNT) if is_brief and not row.answers else row.count
        self._threads = [threading.Thread(target=self._ask) for _ in range(count)]
        self._lock, self._left = threading.Lock(), threading.Event()
        self._connections, self._answered = set(), set()
        self.answers = []
        """The status, the body and the seconds of each."""

    @contextmanager
    def asking(self):
        for thread in self._threads:
            thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._left.set()
                for connection in self._connections:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            for thread in self._threads:
                thread.join()

    def are_answered(self):
        wanted = len(self._threads) if self._row.answers is None else self._row.answers
        return len(self._answered) >= wanted

    def _ask(self):
        while True:
            with self._host.connect() as connection:
                with self._lock:
                    if self._left.is_set():
                        return
                    self._connections.add(connection)
                began = time.monotonic()
                send(connection, "greedy", self._request)
                answer = receive(connection) if self._row.reads else self._left.wait()
                with self._lock:
                    self._connections.remove(connection)
                    if self._left.is_set():
                        return
                    self.answers.append((*answer, time.monotonic() - began))
                    self._answered.add(threading.get_ident())
            # At most 100 a second in all, since these threads share the cores with the host.
            self._left.wait(None if self._is_brief else 0.01 * len(self._threads))
