"""The host's end of a worker process: starts it, talks to it, and notices when it is gone."""

import contextlib
import itertools
import logging
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Literal

import psutil

from wasmllm.backends.checks import overloaded
from wasmllm.backends.outbox import Outbox
from wasmllm.calls import Call
from wasmllm.engine import messages
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import ModelStatus, Progress, Request, Result
from wasmllm.ledger import Places

log = logging.getLogger(__name__)

SILENCE_SECONDS = 10.0
"""A loaded worker that misses its heartbeats for this long has hung."""
LOADING_SILENCE_SECONDS = 600.0
"""Libraries hold the GIL for long stretches while they load."""
_STDERR = 2
_SURE_BYTES = 2000
"""A socket that is writable takes so many without blocking."""

State = Literal["loading", "ready", "stopped", "load-failed", "crashed"]


class Worker:
    """No method waits for the process, so one model can never stall the callers of another."""

    _connection: Connection

    def __init__(
        self,
        name: str,
        load: messages.Load,
        delay: float,
        tenant_delays: Mapping[str, float],
        on_heartbeat: Callable[[], None],
    ) -> None:
        self._name = name
        self._load = load
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._on_heartbeat = on_heartbeat
        self._calls: dict[int, tuple[str, Call[Any]]] = {}
        self._places = Places(self._admits)
        self._outbox = Outbox(tenant_delays)
        self._sending = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._parents: tuple[int, ...] = ()
        self._failure = ""
        self._ended = threading.Event()
        self.state: State = "loading"
        self.description = ""
        self.stats = ModelStatus()
        self.answered: set[str] = set()
        """The tenants whom it has given an answer."""
        self.suspects: set[str] = set()
        """If it died after it had loaded: the tenants whose requests it had."""
        self.last_active = time.monotonic()
        self._thread = threading.Thread(target=self._supervise, args=(delay,), daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    @property
    def idle(self) -> bool:
        return self.state == "ready" and not self._calls

    @property
    def memory_bytes(self) -> int:
        """With the parents of its processes for large input, which last as long as it does."""
        total = 0
        for id in (self._process.pid, *self._parents) if self._process and self.alive else ():
            with contextlib.suppress(psutil.Error):
                total += psutil.Process(id).memory_info().rss
        return total

    def submit(
        self, request: Request[Result], adapter: messages.AdapterSource | None = None
    ) -> Call[Result]:
        number = next(self._numbers)
        call: Call[Result] = Call(lambda read: self._outbox.put(messages.Acknowledge(number, read)))
        call.listen(lambda _: self._cancel(number))
        with self._lock:
            if not self.alive:
                raise InferenceError(ErrorKind.RUNTIME, self._failure)
            if not self._places.take(request.tenant):
                raise overloaded(request, self._load.settings.request_places)
            self._calls[number] = request.tenant, call
            if not self._send_at_once(submit := messages.Submit(number, request, adapter)):
                self._outbox.put(submit)
        return call

    def unload(self, reason: str) -> None:
        log.info("unloading `%s` %s", self._name, reason)
        self.stop()

    def stop(self) -> None:
        self._end("stopped", f"`{self._name}` was stopped; try again")

    def join(self) -> None:
        self._thread.join()

    def _send_at_once(self, submit: messages.Submit) -> bool:
        """On the caller's thread, if that cannot block. Its lock keeps the connection open."""
        if not (self.state == "ready" and submit.is_quick and self._outbox.is_clear_for(submit)):
            return False
        if len(data := pickle.dumps(submit)) > _SURE_BYTES or not self._sending.acquire(False):
            return False
        try:
            (room := select.poll()).register(self._connection, select.POLLOUT)
            if is_writable := bool(room.poll(0)):
                self._connection.send_bytes(data)
            return is_writable
        except OSError:
            return False  # The receiver finds out how the process ended.
        finally:
            self._sending.release()

    def _admits(self, held: Counter[str], tenant: str) -> bool:
        """When the places are gone, a tenant below an equal share may still take one."""
        places, taken = self._load.settings.request_places, len(self._calls)
        return taken < places or (
            taken < 2 * places and held[tenant] < places // len({*held, tenant})
        )

    def _cancel(self, number: int) -> None:
        if self._forget(number):
            self._outbox.put(messages.Cancel(number))

    def _forget(self, number: int) -> bool:
        with self._lock:
            self.last_active = time.monotonic()
            if known := self._calls.pop(number, None):
                self._places.give_back(known[0])
            return known is not None

    def _end(self, state: State, failure: str) -> None:
        with self._lock:
            if not self.alive:
                return
            calls, self._calls = self._calls, {}
            unsent = self._outbox.close()
            if (self.state, state) == ("ready", "crashed"):
                self.suspects = {calls[number][0] for number in calls.keys() - unsent}
            self.state, self._failure = state, failure
            self._ended.set()
            if self._process is not None:
                self._process.kill()
        if state != "stopped":
            # A caller reports it; only a failure that nobody was waiting on would go unseen.
            quiet = calls and state == "load-failed"
            log.log(logging.DEBUG if quiet else logging.WARNING, "%s", failure)
        for _, call in calls.values():
            call.deliver(InferenceError(ErrorKind.RUNTIME, failure))

    def _supervise(self, delay: float) -> None:
        self._ended.wait(delay)
        try:
            connection = self._spawn()
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            self._end("crashed", f"cannot start a worker for `{self._name}`: {cause}")
            return
        if connection is None or self._process is None:
            return
        self._connection = connection
        sender = threading.Thread(target=self._send_all, args=(connection,), daemon=True)
        with connection:
            try:
                sender.start()
                fault = self._receive_all(connection)
            except (EOFError, OSError):
                fault = _describe_exit(self._process)
            except Exception as error:
                fault = self._own_fault(error)
            self._end("crashed", f"the worker of `{self._name}` {fault}; try again")
            self._process.wait()
            if sender.is_alive():
                sender.join()

    def _spawn(self) -> Connection | None:
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if not self.alive:
                return None
            log.debug("loading `%s`", self._name)
            # In a group of its own, Ctrl-C misses it. It ends when our end of the socket closes.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "wasmllm.engine.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )
            return Connection(ours.detach())

    def _send_all(self, connection: Connection) -> None:
        try:
            connection.send_bytes(pickle.dumps(self._load))
            while (command := self._outbox.take()) is not None:
                with self._sending:
                    connection.send_bytes(pickle.dumps(command))
                del command  # It may be large, and the next may be long in coming.
        except OSError:
            pass  # The receiver finds out how the process ended.
        except Exception as error:
            self._end(
                "crashed", f"the worker of `{self._name}` {self._own_fault(error)}; try again"
            )

    def _own_fault(self, error: Exception) -> str:
        log.error("cannot supervise the worker of `%s`", self._name, exc_info=error)
        return f"was stopped after a {type(error).__name__} in the host"

    def _receive_all(self, connection: Connection) -> str:
        """Runs until the worker hangs, and says how."""
        began = time.monotonic()
        step_timeout = self._load.settings.step_timeout_seconds
        # `Connection.poll` would build a selector for each token, while its reader wants the GIL.
        incoming = select.poll()
        incoming.register(connection, select.POLLIN)
        while True:
            silence = SILENCE_SECONDS if self.state == "ready" else LOADING_SILENCE_SECONDS
            # The second look is for a host that was itself suspended.
            if not (
                incoming.poll(1000 * silence) or incoming.poll(2000 * messages.HEARTBEAT_SECONDS)
            ):
                return f"hung for {silence:g} s"
            match connection.recv():
                case messages.Report() as report:
                    self._deliver(report)
                case messages.Heartbeat(seconds) if seconds > step_timeout:
                    return f"hung in one step for over {step_timeout:g} s (`step_timeout_seconds`)"
                case messages.Heartbeat(_, parents):
                    self._parents = parents
                    self._on_heartbeat()
                case messages.Log(level, message):
                    log.log(level, "%s: %s", self._name, message)
                case messages.Ready(description):
                    self._become_ready(description, time.monotonic() - began)
                case messages.LoadFailed(message):
                    self._end("load-failed", f"cannot load `{self._name}`: {message}")

    def _become_ready(self, description: str, seconds: float) -> None:
        with self._lock:
            if self.alive:
                self.state, self.description = "ready", description
                self.last_active = time.monotonic()
        self._outbox.worker_is_ready()
        log.info("loaded `%s` in %.1f s: %s", self._name, seconds, description)

    def _deliver(self, report: messages.Report) -> None:
        self.stats = report.stats
        for number, news in report.events:
            known = self._calls.get(number)
            self._outbox.dealt_with(number)
            if not isinstance(news, Progress):
                self._forget(number)
                if known is not None and not isinstance(news, InferenceError):
                    self.answered.add(known[0])
            if known is not None:
                known[1].deliver(news)


def _describe_exit(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(timeout=1)
    except subprocess.TimeoutExpired:
        return "stopped answering"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
