"""A guest's SQL, run in a worker that it has to itself, and charged to its tenant."""

import itertools
import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from wasmllm.ledger import Account, Charge
from wasmllm.sandbox import SLICE_SECONDS, Guest, Interrupted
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
        self._is_running, self._is_weighed = False, guest.ledger.memory.is_limited
        with ExitStack() as stack:
            self._process = Charge(guest.ledger.memory, _WORKER_BYTES)
            stack.enter_context(guest.on_cancel(self._interrupt))
            self._worker = pool.borrow()
            self._on_cancel = stack.pop_all()
        self._worker.channel.tick_every(SLICE_SECONDS)
        self._heap = guest.charge()
        self._disk = Charge(disk)
        self._numbers = itertools.count()
        self._open: set[int] = set()
        """The connections that the worker has heard of."""
        self._has_warned = False
        self.has_ended = False

    def connect(self, path: Path) -> "RemoteConnection":
        return RemoteConnection(self, next(self._numbers), os.fsencode(path))

    def execute(
        self, number: int, path: bytes, statement: str, parameters: Sequence[Any]
    ) -> messages.Executed:
        if self.has_ended:
            raise StateError("the connection was lost, and rolled back; open it again")
        room = max(1, self._heap.size + self._guest.spare_memory())  # Zero would be no limit.
        self._open.add(number)
        try:
            self._is_running = True
            report = self._await(messages.Execute(number, path, statement, parameters, room))
            self._is_running = False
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
        if report.temporary_bytes < self._disk.size:
            self._disk.resize(report.temporary_bytes)
        self._process.resize(_WORKER_BYTES)
        self._heap.resize(min(room, report.heap_bytes))
        if self._is_weighed and self._worker.has_grown:
            self._weigh()  # What SQLite has freed, the process may not have given back.
        if report.failure and report.failure[0] == "full" and not self._has_warned:
            self._has_warned = True  # The guest's error has no room for the cause.
            logger.warning("a write of %s failed: %s", self._guest.name, report.failure[1])
        return report

    def disconnect(self, number: int) -> None:
        if number in self._open and not self.has_ended:
            self._open.remove(number)
            try:
                self._worker.channel.send(messages.Close(number), self._guest.check)
            except (OSError, Interrupted):
                self._worker.kill()
            if not self._open:
                self._disk.close()

    def close(self) -> None:
        if not self.has_ended:
            for number in list(self._open):
                self.disconnect(number)
            self.has_ended = True
            self._on_cancel.close()
            self._pool.give_back(self._worker)
            for charge in (self._process, self._heap, self._disk):
                charge.close()

    def _await(self, command: messages.Execute) -> messages.Executed:
        channel, pace = self._worker.channel, self._pace
        # Before any SQL, which could subvert the worker, and could not be paused without its id.
        if not self._worker.pid and isinstance(first := channel.receive(pace), messages.Started):
            self._worker.pid = first.pid
        channel.send(command, pace)
        while isinstance(message := channel.receive(pace), messages.WantsDisk):
            pace()  # A statement that fills files never lets a slice pass in silence.
            with suppress(OverflowError):
                self._disk.resize(max(0, message.temporary_bytes))
            channel.send(messages.Verdict(self._disk.size == message.temporary_bytes), pace)
        if not isinstance(message, messages.Executed):
            raise EOFError
        for batch in message.later_batches:
            self._guest.check()
            self._guest.give_way()  # It keeps its turn, since nobody is charged for these yet.
            message.rows.extend(messages.read_batch(batch))
        return message

    def _pace(self) -> None:
        """The worker computes in the guest's turn, which is offered up after each slice."""
        self._guest.pace(self._stopped)

    def _interrupt(self) -> None:
        """From the thread that cancels the guest. A worker between statements can be kept."""
        if self._is_running:
            self._worker.kill()

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """Pauses a statement at any point. If the host dies meanwhile, the system continues the
        worker, as it does every stopped process of an orphaned group.
        """
        self._signal(signal.SIGSTOP)
        try:
            if self._is_weighed:
                self._weigh()  # Or each of many paused statements could hold all that one may.
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _weigh(self) -> None:
        if self._worker.pid:
            with suppress(psutil.Error):
                held = psutil.Process(self._worker.pid).memory_full_info().uss
                self._process.resize(max(_WORKER_BYTES, held - self._heap.size))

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
