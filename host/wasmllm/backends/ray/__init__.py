"""The local engine behind Ray Serve's replicas. Ray places, scales and restarts them."""

import functools
import importlib.util
import logging
import math
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import structs

from wasmllm.backends.checks import shutting_down
from wasmllm.backends.local import preloaded
from wasmllm.backends.ray.private_cluster import private_cluster
from wasmllm.backends.ray.routing import Sessions
from wasmllm.backends.relay import Relay, Report
from wasmllm.calls import Call
from wasmllm.config.compute import RayCompute, Replicas
from wasmllm.config.models import ModelSettings
from wasmllm.config.runtime import RuntimeConfig, Tables
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ConfigError, ErrorKind, InferenceError
from wasmllm.inference import Ending, ModelStatus, Request, Result, Text, TokenizeRequest
from wasmllm.store.catalog import Catalog
from wasmllm.waking import Signal

if TYPE_CHECKING:
    from wasmllm.backends.ray.deployment import ServedModel

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEAVING_SECONDS = 5.0


class RayBackend:
    """Joins the cluster, and deploys a model, when that is first needed."""

    def __init__(self, config: RuntimeConfig, compute: RayCompute) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError('`type = "ray"` needs Ray; install wasmllm with the extra `[ray]`')
        self._config = config
        self._compute = compute
        self._address = compute.address or os.environ.get("RAY_ADDRESS")
        self._catalog = Catalog(config)
        self._lock = threading.Lock()
        self._deploying = threading.Lock()
        self._deployments: dict[str, Future[ServedModel]] = {}
        self._names: dict[str, dict[str, None]] = {}
        """For each deployment, the names that it has been asked for by."""
        self._opened = ExitStack()
        self._has_joined = False
        self._is_closed = False
        self._deployed = Signal()
        self._sessions = Sessions()
        self._relay = Relay(config)
        for name in preloaded(config):
            try:
                self._catalog.locate(name)
                self.submit(TokenizeRequest(model=name, tenant="", prompt=Text("")))
            except InferenceError as error:
                log.warning("cannot preload `%s`: %s", name, error)

    def submit(self, request: Request[Result]) -> Call[Result]:
        return self._relay.start(request, functools.partial(self._run, request))

    def models(self) -> list[str]:
        return self._catalog.names()

    def status(self) -> list[ModelStatus]:
        with self._lock:
            known = [(tuple(self._names[base]), each) for base, each in self._deployments.items()]
        return [self._status(names, deployment) for names, deployment in known]

    def close(self) -> None:
        """Deployments on a shared cluster stay, for the other hosts."""
        self._is_closed = True
        self._relay.close()
        # Ray tries for minutes to join a cluster that is not there, and cannot be interrupted.
        patience = _LEAVING_SECONDS if self._address else -1
        if self._deploying.acquire(timeout=patience):
            try:
                self._opened.close()
            finally:
                self._deploying.release()

    async def _run(self, request: Request[Any], report: Report) -> Ending:
        pending = self._deployment(request.model)
        await self._deployed.until(pending.done)
        with self._sessions.of(request, self._replicas(request.model)) as session:
            return await pending.result().run(request, session, report)

    def _status(self, names: tuple[str, ...], pending: "Future[ServedModel]") -> ModelStatus:
        if not pending.done() or pending.exception():
            return ModelStatus(names, "failed" if pending.done() else "loading", "Ray Serve")
        return pending.result().status(names, sum(map(self._relay.running, names)))

    def _deployment(self, asked: str) -> "Future[ServedModel]":
        """Adapters share their base's. One that failed is tried again by the next call."""
        name = self._config.model(asked).base or asked
        with self._lock:
            known = self._deployments.get(name)
            if known is None or (known.done() and known.exception()):
                deploy = functools.partial(self._deploy, name, self._replica_config(name))
                known = self._deployments[name] = _in_background(deploy)
                known.add_done_callback(lambda _: self._deployed.notify())
            self._names.setdefault(name, {})[asked] = None
            return known

    def _deploy(self, name: str, config: RuntimeConfig) -> "ServedModel":
        with self._deploying:
            if self._is_closed:
                raise shutting_down()
            try:
                self._join()
                from wasmllm.backends.ray.deployment import ServedModel

                deployment = ServedModel(name, config, self._replicas(name))
                return self._opened.enter_context(closing(deployment))
            except Exception as error:
                log.warning("cannot deploy `%s` on Ray: %s", name, error)
                raise InferenceError(
                    ErrorKind.RUNTIME, f"cannot deploy `{name}` on Ray; see the host's log"
                ) from None

    def _join(self) -> None:
        """A program that has us as a plugin may have connected already, and is left so."""
        if self._has_joined:
            return
        with ExitStack() as stack:
            address = None
            if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
                # Before the import: Ray reads its environment as it loads.
                address = self._address or stack.enter_context(private_cluster())
            from wasmllm.backends.ray.deployment import connection

            stack.enter_context(connection(address))
            self._opened.enter_context(stack.pop_all())
        self._has_joined = True

    def _replicas(self, name: str) -> Replicas:
        return self._config.model(name).ray or self._compute

    def _replica_config(self, name: str) -> RuntimeConfig:
        """One model, its draft and adapters, and the tenants' weights, but no key or token."""
        model = self._located(name)
        threads = model.threads or max(1, math.ceil(self._replicas(name).num_cpus))
        models = {name: structs.replace(model, threads=threads)}
        if model.draft is not None:
            models[model.draft] = structs.replace(self._located(model.draft), draft=None)
        models |= {
            known: structs.replace(
                table, adapter=str(self._config.resolve(table.adapter)), preload=False
            )
            for known, table in self._config.tables.models.items()
            if table.base == name and table.adapter is not None
        }
        tenants = self._config.tables.tenants
        weights = {tenant: TenantSettings(weight=tenants[tenant].weight) for tenant in tenants}
        return RuntimeConfig(Tables(models=models, tenants=weights))

    def _located(self, name: str) -> ModelSettings:
        path = self._catalog.locate(name).path
        return structs.replace(self._config.model(name), path=path and str(path), preload=False)


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Off the main thread, Ray leaves our signal handlers alone."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="wasmllm-ray", daemon=True).start()
    return future
