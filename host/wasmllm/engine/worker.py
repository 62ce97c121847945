"""A worker process: loads one model, and runs its engine until the host hangs up."""

import contextlib
import gc
import logging
import math
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from wasmllm.engine import messages
from wasmllm.engine.adapters import AdapterCache, Wanted
from wasmllm.engine.encoding import EncoderEngine
from wasmllm.engine.events import Engine, Event
from wasmllm.engine.generating import GeneratorEngine
from wasmllm.engine.isolation import BoundedWorkplace, Isolation
from wasmllm.engine.lanes import Lanes
from wasmllm.engine.limits import resolve_limits
from wasmllm.errors import WasmllmError, unexpected
from wasmllm.inference import (
    DetokenizeRequest,
    Ending,
    Progress,
    TokenizeRequest,
)
from wasmllm.machine import usable_cores
from wasmllm.models.encoder import EncoderModel
from wasmllm.models.loading import Model, fit_draft, load_model
from wasmllm.models.translation import translate

log = logging.getLogger("wasmllm.worker")

_SWITCH_SECONDS = 0.001
_QUIET_SECONDS = 0.03
"""Working ahead any sooner would take a core from the last answer, or from a call that follows."""
_STACK_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class _Pending:
    """A request that the engine has not been given yet."""

    submitted: messages.Submit
    workplace: BoundedWorkplace
    task: Callable[[], None]


@dataclass(frozen=True, slots=True)
class _Arrived:
    number: int


@dataclass(frozen=True, slots=True)
class _Prepared:
    number: int
    tenant: str
    job: Any
    adapter: Wanted | None


@dataclass(frozen=True, slots=True)
class _Answered:
    number: int
    ending: Ending


_Item = messages.Command | _Arrived | _Prepared | _Answered | None
"""None only wakes the loop."""


class _Host(logging.Handler):
    """The connection to the host. When it closes, for whatever reason, the process ends."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, reply: messages.Reply) -> None:
        try:
            with self._sending:
                self._connection.send_bytes(pickle.dumps(reply))
        except OSError:
            os._exit(0)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(messages.Log(record.levelno, self.format(record)))


class _Worker:
    """Only the main thread touches the engine. Others hand it things through the inbox."""

    _model: Model

    def __init__(self, host: _Host) -> None:
        self._host = host
        self._inbox: SimpleQueue[_Item] = SimpleQueue()
        self._intake = Lanes()
        self._isolation = Isolation(lambda: self._model)
        self._preparing: dict[int, _Pending] = {}
        self._awaiting_adapter: dict[int, Any] = {}
        self._step_began: float | None = None

    def run(self, load: messages.Load) -> None:
        for task in (self._listen, self._beat):
            threading.Thread(target=_or_exit, args=(task,), daemon=True).start()
        try:
            threads = load.settings.threads or usable_cores()
            self._model = load_model(load.source, load.settings.precision, threads)
            self._engine = _engine_for(self._model, load, threads)
            self._adapters = AdapterCache(
                self._model.runner.adapters,
                self._model.directory,
                load.settings.adapter_memory_mib << 20,
                wake=partial(self._inbox.put, None),
            )
        except WasmllmError as error:
            self._host.send(messages.LoadFailed(str(error)))
        except Exception as error:
            log.debug("the load failed", exc_info=True)
            remedy = "run with `--log-level debug` to see where"
            self._host.send(messages.LoadFailed(f"{type(error).__name__}: {error}; {remedy}"))
        else:
            self._host.send(messages.Ready(self._model.description))
            gc.freeze()
            self._loop()

    def _loop(self) -> NoReturn:
        engine = self._engine
        while True:
            events = [] if engine.has_work else self._handle(self._wait())
            while not self._inbox.empty():
                events += self._handle(self._inbox.get())
            events += self._admit()
            if engine.has_work:
                if events:
                    self._report(events)
                self._step_began = time.monotonic()
                events = engine.step()
                self._step_began = None
            if events or not self._preparing:
                self._report(events)

    def _wait(self) -> _Item:
        """For the next item, or until there is something to do about adapters."""
        due = self._adapters.due
        with contextlib.suppress(Empty):
            return self._next(until=min(due, time.monotonic() + _QUIET_SECONDS))
        while self._inbox.empty() and time.monotonic() < due and self._engine.work_ahead():
            pass
        with contextlib.suppress(Empty):
            return self._next(until=due)
        return None

    def _next(self, until: float) -> _Item:
        seconds = max(0.0, until - time.monotonic())
        return self._inbox.get(timeout=None if seconds == math.inf else seconds)

    def _admit(self) -> list[Event]:
        """Hand the engine the requests whose adapters have arrived."""
        events: list[Event] = []
        for number, error in self._adapters.advance():
            job = self._awaiting_adapter.pop(number)
            events += [(number, error)] if error else self._engine.add(job)
        return events

    def _report(self, events: list[Event]) -> None:
        stats, adapters = self._engine.stats, self._adapters
        for number, news in events:
            if not isinstance(news, Progress):
                adapters.release(number)
        if names := adapters.names:
            queued = stats.queued + len(self._awaiting_adapter)
            stats = replace(stats, queued=queued, adapters=names, adapter_bytes=adapters.size)
        self._host.send(messages.Report(events, stats))

    def _handle(self, item: _Item) -> list[Event]:
        match item:
            case _Arrived(number) if pending := self._preparing.get(number):
                request, adapter = pending.submitted.request, pending.submitted.adapter
                known = self._adapters.known(adapter) if adapter else None
                if pending.submitted.is_quick and (adapter is None or known):
                    self._prepare(number, known)
                else:
                    self._intake.submit(request.tenant, pending.task)
            case messages.Cancel(number):
                self._awaiting_adapter.pop(number, None)
                self._engine.cancel(number)
                self._adapters.release(number)
            case messages.Acknowledge(number, tokens):
                self._engine.acknowledge(number, tokens)
            case _Prepared(number, tenant, job, wanted) if self._preparing.pop(number, None):
                if wanted is None:
                    return self._engine.add(job)
                self._awaiting_adapter[number] = job
                self._adapters.acquire(number, tenant, wanted)
            case _Answered(number, ending) if self._preparing.pop(number, None):
                return [(number, ending)]
        return []

    def _prepare(self, number: int, wanted: Wanted | None = None) -> None:
        if (pending := self._preparing.get(number)) is None:
            return
        request, adapter = pending.submitted.request, pending.submitted.adapter
        try:
            if isinstance(request, TokenizeRequest | DetokenizeRequest):
                ending = translate(self._model, request, pending.workplace)
                self._inbox.put(_Answered(number, ending))
            else:
                if adapter and not wanted:
                    wanted = self._adapters.find(adapter)
                version = wanted.version if wanted else None
                job = self._engine.prepare(number, request, version, pending.workplace)
                self._inbox.put(_Prepared(number, request.tenant, job, wanted))
        except BaseException as error:  # A panic in a Rust library is no Exception.
            self._inbox.put(_Answered(number, unexpected(error, log)))

    def _listen(self) -> NoReturn:
        while True:
            self._inbox.put(self._take_note(self._host.receive()))

    def _take_note(self, command: messages.Command) -> _Item:
        """A cancelled request is stopped and dropped here, however long the loop is away."""
        match command:
            case messages.Submit(number, request):
                workplace = BoundedWorkplace(self._isolation, request.tenant)
                task = partial(self._prepare, number)
                self._preparing[number] = _Pending(command, workplace, task)
                return _Arrived(number)
            case messages.Cancel(number) if pending := self._preparing.pop(number, None):
                pending.workplace.stop()
                self._intake.withdraw(pending.submitted.request.tenant, pending.task)
        return command

    def _beat(self) -> NoReturn:
        while True:
            began = self._step_began
            seconds = time.monotonic() - began if began else 0.0
            self._host.send(messages.Heartbeat(seconds, self._isolation.parents))
            time.sleep(messages.HEARTBEAT_SECONDS)


def _or_exit(task: Callable[[], NoReturn]) -> None:
    """Without one of its threads a worker would look ready, and never answer."""
    try:
        task()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _engine_for(model: Model, load: messages.Load, threads: int) -> Engine[Any]:
    settings, draft = load.settings, None
    if load.draft:
        draft = fit_draft(model, load_model(load.draft.source, load.draft.precision, threads))
    if isinstance(model, EncoderModel):
        return EncoderEngine(model, settings, load.weights)
    limits = resolve_limits(settings, model, draft)
    return GeneratorEngine(model, limits, load.weights, speculate=settings.speculation, draft=draft)


def main() -> None:
    # The engine needs the GIL back promptly after each step, whatever is being prepared.
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)
    host = _Host(Connection(int(sys.argv[1])))
    load = host.receive()
    logging.basicConfig(handlers=[host], format="%(message)s")
    logging.getLogger("wasmllm").setLevel(load.log_level)
    _Worker(host).run(load)


if __name__ == "__main__":
    main()
