"""Apps that can be opened, called and closed at any time, by any trigger."""

import contextvars
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from wasmllm.apps.deployment import AppPlan, Deployment, TimeLimit
from wasmllm.apps.reuse import Reuse
from wasmllm.calls import Backend
from wasmllm.capabilities import (
    AppContext,
    Capability,
    Prepare,
    llm,
    outbound,
    state,
    system,
    variables,
)
from wasmllm.config.limits import Limits
from wasmllm.errors import ComponentError
from wasmllm.ledger import Ledgers
from wasmllm.sandbox import MAX_POOLS, Guest, Instance, Sandbox, Spares

T = TypeVar("T")

_CAPABILITIES = [each.CAPABILITY for each in (system, llm, state, variables, outbound)]
_CAPABILITIES += [system.PREVIEW_1]
_INTERFACES = [interface for each in _CAPABILITIES for interface in each.interfaces]


def load(
    sandbox: Sandbox, plan: AppPlan, limits: Limits, stack: ExitStack, pools: int = MAX_POOLS
) -> dict[str, Spares]:
    """Compile, link and check an app's components, which last until `stack` closes."""
    loaded = {}
    for name, component in plan.components.items():
        shown = f"the component `{name}` of {plan.name}"
        program = sandbox.load(component.source, _INTERFACES, name=shown)
        stack.callback(program.close)
        for alternatives in component.exports:
            program.require_any(alternatives)
        loaded[name] = stack.enter_context(closing(Spares(sandbox, program, limits, pools)))
    return loaded


def _configure(capability: Capability, context: AppContext) -> Prepare:
    prepare = capability.configure(context)
    if capability.outlasts_requests:
        return prepare
    return lambda guest, grants: guest.provide_for_request(lambda: prepare(guest, grants))


class Host:
    """What apps share. `observe` wraps each guest's run, on its thread, and is given its name.

    An instance answers up to `reuse_count` requests.
    """

    def __init__(
        self,
        limits: Limits,
        backend: Backend,
        ledgers: Ledgers,
        observe: Callable[[str], AbstractContextManager[object]] = lambda _: nullcontext(),
        reuse_count: int = 1,
    ) -> None:
        self.limits, self.ledgers, self.observe = limits, ledgers, observe
        self.reuse_count = reuse_count
        self._backend = backend
        self._resources = ExitStack()
        self._sandbox = self._resources.enter_context(Sandbox())
        self.processor = self._sandbox.processor
        self.threads = self._resources.enter_context(
            ThreadPoolExecutor(limits.max_concurrent_requests, "wasmllm-guest")
        )

    @contextmanager
    def open(self, deployment: Deployment) -> Iterator[list["App"]]:
        """All of its apps or none. No state is touched until every component has loaded."""
        with ExitStack() as stack:
            owned = {plan: stack.enter_context(ExitStack()) for plan in deployment.apps}
            # The pools of the versions before it are about to go, and must not crowd out its own.
            pools = min(len(self._sandbox.pooling_engines), 3 * MAX_POOLS) + MAX_POOLS
            loaded = {x: load(self._sandbox, x, self.limits, owned[x], pools) for x in owned}
            files = deployment.state.place(lambda: self._scratch)
            apps = []
            for plan, resources in owned.items():
                context = AppContext(self.limits, self._backend, resources, files[plan.name])
                apps.append(stack.enter_context(closing(App(self, plan, loaded[plan], context))))
            yield apps

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _scratch(self) -> Path:
        """For state that has no place of its own. It outlasts any one version of an app."""
        return Path(self._resources.enter_context(tempfile.TemporaryDirectory()))


class App:
    """One version of an app. It owns its components, its open state and its connections."""

    def __init__(
        self, host: Host, plan: AppPlan, loaded: dict[str, Spares], context: AppContext
    ) -> None:
        self.name, self.context = plan.name, context
        self._host, self.plan = host, plan
        self._instances = {name: Reuse(spares) for name, spares in loaded.items()}
        self._ledger = host.ledgers[plan.name]
        configured = [(each, _configure(each, context)) for each in _CAPABILITIES]
        self._prepare = {x.host: prepare for each, prepare in configured for x in each.interfaces}
        self._users = 0
        self._closed = False
        self._changed = threading.Condition()
        self._refilling = threading.Lock()

    def guest(self, component: str, limit: TimeLimit = "request_timeout_seconds") -> Guest:
        """For one `call`. Its time runs from now."""
        limits = self._host.limits
        timeout, key = getattr(limits, limit), f"limits.{limit}"
        if (own := self.plan.components[component].timeout_seconds) < timeout:
            timeout, key = own, f"component.{component}.tool.wasmllm.timeout_seconds"
        return Guest(f"{self.name}/{component}", limits, timeout, self._ledger, key)

    @contextmanager
    def guest_for_request(self, component: str) -> Iterator[Guest]:
        """As `guest`, but its instance may have answered before. On the event loop, in a `hold`."""
        instances = self._instances[component]
        if guest := instances.take():
            guest.renew()
        else:
            guest = self.guest(component)
            if self.plan.components[component].wagi_argv is None:  # A command runs only once.
                guest.requests_left = self._host.reuse_count - 1
        yield guest
        instances.give_back(guest)

    def call(self, component: str, guest: Guest, work: Callable[[Instance], T]) -> Future[T]:
        """Run `work` on a guest thread, with the guest's instance, in the caller's context.

        To stop it, cancel `guest`, and never the future.
        """
        grants = self.plan.components[component].grants
        guest.prepare = lambda kind: self._prepare[kind](guest, grants)
        held = self.hold()  # For `run` to end: a call stays queued even if no new thread can start.

        instances = self._instances[component]

        def answer() -> T:
            with self._host.observe(guest.name):
                return instances.run(guest, lambda: guest.share(self._host.processor), work)

        def run(outcome: Future[T]) -> None:
            with held:
                try:
                    outcome.set_result(answer())
                except BaseException as error:
                    outcome.set_exception(error)
                del outcome  # Or an error's traceback would lead back to the error.
                # Only now, or a request would keep its place while the next one's instance is made.
                self._refill(instances.spares)

        future: Future[T] = Future()
        self._host.threads.submit(contextvars.copy_context().run, run, future)
        return future

    def hold(self) -> ExitStack:
        """Holds off `close` from now until the result is closed."""
        with self._changed:
            if self._closed:
                raise ComponentError(f"{self.name} has been closed; open it again")
            self._users += 1
        held = ExitStack()
        held.callback(self._release)
        return held

    def close(self) -> None:
        """Blocks until its calls have ended, so never on an event loop."""
        with self._changed:
            self._changed.wait_for(lambda: not self._users)
            self._closed = True
        for instances in self._instances.values():
            instances.close()
        self.context.resources.close()

    def _refill(self, spares: Spares) -> None:
        """Starting an instance runs the app's code outside its turns, so on one thread at most."""
        if self._refilling.acquire(blocking=False):
            try:
                spares.refill()
            finally:
                self._refilling.release()

    def _release(self) -> None:
        with self._changed:
            self._users -= 1
            self._changed.notify_all()
