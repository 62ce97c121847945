"""A guest's SQL, run in a worker that it has to itself, and charged to its tenant."""

import itertools
import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from wasmllm.ledger import Account, Charge
from wasmllm.sandbox import SLICE_SECONDS, Guest
from wasmllm.sql import messages
from wasmllm.sql.connection import StateError, Table
from wasmllm.sql.pool import Pool

logger = logging.getLogger(__name__)

_WORKER_BYTES = 3 << 20
"""What a worker does not share with the process that forked it, before it runs any SQL."""


class Loan:
    """A worker, from a guest's first connection to its end. `disk` holds temporary files."""

    def __init__(self, guest: Guest, pool: Pool, disk: Account) -> None:
        self._guest, self._pool = guest, pool
        self._process = Charge(guest.ledger.memory, _WORKER_BYTES)
        self._worker = pool.borrow()
        self._heap = guest.charge()
        self._disk = Charge(disk)
        self._numbers = itertools.count()
        self._open: set[int] = set()
        self._has_warned = False
        self.has_ended = False

    def connect(self, path: Path) -> "RemoteConnection":
        self._open.add(number := next(self._numbers))
        return RemoteConnection(self, number, os.fsencode(path))

    def execute(
        self, number: int, path: bytes, statement: str, parameters: Sequence[Any]
    ) -> messages.Executed:
        if self.has_ended:
            raise StateError("the connection was lost, and rolled back; open it again")
        room = self._heap.size + self._guest.spare_memory()
        command = messages.Execute(number, path, statement, list(parameters), room)
        try:
            with self._guest.on_cancel(self._worker.kill):
                report = self._await(command)
            self._guest.check()  # A kill that is on its way must not find the worker lent again.
        except BaseException as error:
            self._worker.kill()
            self.close()
            if not isinstance(error, OSError | EOFError):
                raise
            self._guest.check()
            logger.warning("the process that ran the SQL of %s crashed", self._guest.name)
            raise StateError(
                "the process that ran the statement crashed, and what was not committed is rolled "
                "back; open the database again"
            ) from None
        self._worker.peak_heap_bytes = report.peak_heap_bytes
        self._disk.resize(min(self._disk.size, report.temporary_bytes))
        self._process.resize(_WORKER_BYTES)
        self._heap.resize(min(room, report.heap_bytes))
        if report.failure and report.failure[0] == "full" and not self._has_warned:
            self._has_warned = True  # The guest's error has no room for the cause.
            logger.warning("a write of %s failed: %s", self._guest.name, report.failure[1])
        return report

    def disconnect(self, number: int) -> None:
        if number in self._open and not self.has_ended:
            self._open.remove(number)
            try:
                self._worker.channel.socket.settimeout(0)
                self._worker.channel.send(messages.Close(number))
            except OSError:
                self._worker.kill()

    def close(self) -> None:
        if not self.has_ended:
            for number in list(self._open):
                self.disconnect(number)
            self.has_ended = True
            self._pool.give_back(self._worker)
            for charge in (self._process, self._heap, self._disk):
                charge.close()

    def _await(self, command: messages.Execute) -> messages.Executed:
        """The worker computes in the guest's turn, which is offered up after each slice."""
        channel = self._worker.channel
        answer: messages.Command | None = command
        while True:
            if answer:
                # A time-out of zero would mean something else.
                channel.socket.settimeout(self._guest.remaining() + 0.001)
                channel.send(answer)
            answer = None
            channel.socket.settimeout(SLICE_SECONDS)
            try:
                message = channel.receive()
            except TimeoutError:
                self._guest.pace(self._stopped)
                continue
            match message:
                case messages.Started(pid):
                    # Only the first, which is sent before any SQL can have subverted the worker.
                    self._worker.pid = self._worker.pid or pid
                case messages.WantsDisk(size):
                    with suppress(OverflowError):
                        self._disk.resize(max(0, size))
                    answer = messages.Verdict(self._disk.size == size)
                case messages.Executed() as report:
                    return report

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """Pauses a statement at any point. If the host dies meanwhile, the system continues the
        worker, as it does every stopped process of an orphaned group.
        """
        self._signal(signal.SIGSTOP)
        try:
            # Or any number of paused statements could each hold all that one may.
            if self._guest.ledger.memory.is_limited and self._worker.pid:
                with suppress(psutil.Error):
                    held = psutil.Process(self._worker.pid).memory_full_info().uss
                    self._process.resize(max(_WORKER_BYTES, held - self._heap.size))
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        # Once a worker has ended, its id may become another process's.
        if self._worker.pid and (number == signal.SIGCONT or self._worker.is_alive):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._worker.pid, number)


class RemoteConnection:
    def __init__(self, loan: Loan, number: int, path: bytes) -> None:
        self._loan, self._number, self._path = loan, number, path
        self._was_writing = False

    @property
    def is_writing(self) -> bool:
        return self._was_writing and not self._loan.has_ended

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Table:
        report = self._loan.execute(self._number, self._path, statement, parameters)
        self._was_writing = report.is_writing
        if report.failure:
            kind, message = report.failure
            raise messages.FAILURES[kind](message)
        return report.columns, report.rows

    def close(self) -> None:
        self._was_writing = False
        self._loan.disconnect(self._number)
