"""The trigger that runs components on their schedules."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime

import anyio

from wasmllm.apps.deployment import HANDLE_CRON, AppPlan
from wasmllm.apps.host import App
from wasmllm.config.manifest import Job
from wasmllm.errors import ComponentError
from wasmllm.listening import Admission, Start
from wasmllm.sandbox import Cancelled, Err, Exit, Guest, Instance, Record, TimedOut
from wasmllm.waking import Signal
from wasmllm.wasi.http import Origin

logger = logging.getLogger(__name__)

_GLANCE_SECONDS = 30
"""A sleep does not notice that the clock was set, or the machine suspended."""


class Trigger:
    """`origin` tells how an app, by name, reaches its own routes. `count` is given each run's app,
    component and outcome.
    """

    def __init__(
        self,
        admission: Admission,
        origin: Callable[[str], Origin],
        count: Callable[[str, str, str], object],
    ) -> None:
        self._admission, self._origin, self._count = admission, origin, count
        self._apps: dict[str, App] = {}
        self._due: dict[tuple[str, Job], datetime | None] = {}
        self._running: set[tuple[str, str]] = set()
        self._changed = Signal()

    def schedule(self, apps: Sequence[App]) -> None:
        """Before running, or on the event loop. A job that stays neither misses nor repeats."""
        now = datetime.now(UTC)
        self._apps = {app.name: app for app in apps}
        self._due = {
            (app.name, job): self._due.get((app.name, job)) or job.schedule.after(now)
            for app in apps
            for job in app.plan.jobs
        }
        self._changed.notify()

    async def run(self, start: Start) -> None:
        """Starts each run that falls due, until it is cancelled."""
        while True:
            now = datetime.now(UTC)
            for (name, job), due in self._due.items():
                if due and due <= now:
                    self._due[name, job] = job.schedule.after(now)
                    start(self._run_alone(name, job.component, due))
            await self._sleep()

    async def _sleep(self) -> None:
        times = self._due
        waits = (due.timestamp() - time.time() for due in times.values() if due)
        with anyio.move_on_after(min([_GLANCE_SECONDS, *waits])):
            await self._changed.until(lambda: self._due is not times)

    async def _run_alone(self, name: str, component: str, due: datetime) -> None:
        """By name, so that a new version's run does not overlap an old one's."""
        app = self._apps.get(name)
        if app is None or all(job.component != component for job in app.plan.jobs):
            return  # A reload has just removed it.
        if (name, component) in self._running:
            logger.warning("%s/%s skips a run, since its last has not ended", name, component)
            self._count(name, component, "skipped")
            return
        self._running.add((name, component))
        try:
            with app.hold():
                self._count(name, component, await self._run(app, component, due))
        finally:
            self._running.remove((name, component))

    async def _run(self, app: App, component: str, due: datetime) -> str:
        guest, began = app.guest(component, "cron_timeout_seconds"), time.monotonic()
        while not await self._admission.enter(app.name):
            if not guest.remaining():
                return _report(
                    guest, TimedOut("it found no place (limits.max_concurrent_requests)")
                )
        try:
            guest.provide(self._origin(app.name))
            call = app.call(component, guest, lambda instance: _handle(instance, due))
            if error := await _fault(guest, call):
                return _report(guest, error)
        finally:
            self._admission.leave(app.name)
        logger.info("%s ran its job in %.1f s", guest.name, time.monotonic() - began)
        return "ok"


def describe_jobs(apps: Iterable[AppPlan]) -> Iterator[str]:
    for app in apps:
        for job in app.jobs:
            due = job.schedule.after(datetime.now(UTC))
            when = f"next at {due:%Y-%m-%d %H:%M:%S} UTC" if due else "never again"
            yield f"{app.name}/{job.component}: {job.schedule.expression} ({when})"


def _handle(instance: Instance, due: datetime) -> None:
    try:
        result = instance.call(*HANDLE_CRON, Record(timestamp=int(due.timestamp())))
    except Exit as stop:
        if stop.code:
            raise ComponentError(f"it exited with status {stop.code}") from None
        return
    if isinstance(result, Err):
        raise ComponentError(f"it gave the error {result.value.value[:500]}")


async def _fault(guest: Guest, call: Future[None]) -> BaseException | None:
    ended = Signal()
    call.add_done_callback(lambda _: ended.notify())
    try:
        await ended.until(call.done)
    except anyio.get_cancelled_exc_class():
        guest.cancel(reason := "the host is stopping")
        return Cancelled(reason)
    return call.exception()


def _report(guest: Guest, error: BaseException) -> str:
    if isinstance(error, ComponentError):
        logger.error("%s failed in its job: %s", guest.name, error)
    else:
        logger.error("the host failed while it ran %s", guest.name, exc_info=error)
    return "timed-out" if isinstance(error, TimedOut) else "failed"
