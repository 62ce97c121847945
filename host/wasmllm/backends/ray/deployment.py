"""One model as a Ray Serve application."""

import contextlib
import faulthandler
import hashlib
import importlib.metadata
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock
from urllib.parse import quote

import msgspec
import ray
from ray import serve
from ray._private import auto_init_hook, ray_constants
from ray.exceptions import RayActorError, RayError
from ray.experimental import internal_kv
from ray.serve.exceptions import BackPressureError, RayServeException, ReplicaUnavailableError

from wasmllm.backends.ray.replica import Farewell, Replica
from wasmllm.backends.relay import Report
from wasmllm.config.compute import Replicas
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Ending, ModelStatus, Request
from wasmllm.ledger import RETRY_SECONDS

log = logging.getLogger(__name__)

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_NAMESPACE = "wasmllm"
_HEALTH_CHECK_SECONDS = 2.0
_COUNTERS = ("cached_tokens", "preemptions", "loads", "failures", "adapter_bytes")


@contextlib.contextmanager
def connection(address: str | None) -> Iterator[None]:
    """With no address, this process is connected already."""
    with contextlib.ExitStack() as stack:
        if address is not None:
            # Or Serve's threads, which outlive the connection, start a cluster with Ray's defaults.
            auto_init_hook.enable_auto_connect = False
            _connect(address)
            stack.callback(ray.shutdown)
            logging.getLogger("ray.serve").setLevel(logging.ERROR)
        # Requests go by handle. A Serve that is already running keeps its own options.
        serve.start(proxy_location="Disabled")
        yield


def _connect(address: str) -> None:
    """Wasmtime catches a guest's trap as a signal. Under either of the two handlers that Ray would
    put in its place, that trap would end the host."""
    with (
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        mock.patch.object(faulthandler, "enable"),
    ):
        ray.init(address, namespace="serve", logging_level=logging.ERROR, log_to_driver=False)


class ServedModel:
    """Hosts with the same settings share the replicas; other settings roll them over."""

    def __init__(self, name: str, config: RuntimeConfig, replicas: Replicas) -> None:
        self._name = name
        self._reports: dict[str, ModelStatus] = {}
        places = config.model(name).request_places
        options = {
            "autoscaling_config": {
                "min_replicas": replicas.min_replicas,
                "max_replicas": replicas.max_replicas or max(1, replicas.min_replicas),
                "target_ongoing_requests": replicas.target_ongoing_requests,
            },
            "ray_actor_options": {"num_cpus": replicas.num_cpus, "num_gpus": replicas.num_gpus},
            # The engine must see the queue, to share it fairly.
            "max_ongoing_requests": 2 * places,
            "max_queued_requests": places,
            "health_check_period_s": _HEALTH_CHECK_SECONDS,
            "request_router_config": {"request_router_class": _ROUTER},
            "logging_config": {"enable_access_log": False},
        }
        settings = (importlib.metadata.version("wasmllm"), config.tables, options)
        digest = hashlib.sha256(msgspec.json.encode(settings, order="sorted")).digest()
        application = f"wasmllm-{quote(name, safe='')}"
        running = serve.status().applications.get(application)
        # Deploying restarts every replica, even if nothing has changed.
        is_current = internal_kv._internal_kv_get(application, namespace=_NAMESPACE) == digest
        if not (running and is_current and running.status != "DEPLOY_FAILED"):
            log.info("deploying `%s` on Ray Serve as `%s`", name, application)
            target = serve.deployment(Replica, name="engine", **options).bind(config.tables)
            serve.run_many(
                [serve.RunTarget(target, application, route_prefix=None)],
                wait_for_applications_running=False,
            )
            internal_kv._internal_kv_put(application, digest, namespace=_NAMESPACE)
        self._handle = serve.get_app_handle(application).options(method_name="run", stream=True)

    async def run(self, request: Request[Any], session: str, report: Report) -> Ending:
        response = self._handle.options(session_id=session).remote(request)
        farewell = None
        try:
            async for news in response:
                if isinstance(news, Farewell):
                    farewell = news
                else:
                    await report(news)
        except BackPressureError:
            raise InferenceError(
                ErrorKind.OVERLOADED,
                f"every replica of `{self._name}` is full or still starting; try again",
                RETRY_SECONDS,
            ) from None
        except (RayActorError, ReplicaUnavailableError):
            log.warning("a replica of `%s` was lost", self._name)
        except (RayError, RayServeException) as error:
            log.debug("Ray failed", exc_info=True)
            raise InferenceError(
                ErrorKind.RUNTIME,
                f"Ray could not run `{self._name}` ({type(error).__name__}); see `serve status`, "
                "and check that every node has this host's version of wasmllm",
            ) from None
        finally:
            if farewell is None:
                # It raises again whatever kept the request from a replica.
                with contextlib.suppress(RayError, RayServeException):
                    response.cancel()
        if farewell is None:
            raise InferenceError(
                ErrorKind.RUNTIME,
                f"the replica of `{self._name}` was lost; try again, and Ray will use another",
            )
        for status in farewell.status:
            self._reports[farewell.replica] = status
        return farewell.ending

    def close(self) -> None:
        """Stops telling Serve of this host's load. The replicas stay."""
        self._handle.shutdown()

    def status(self, names: tuple[str, ...], running: int) -> ModelStatus:
        """The counters of every replica that has answered this host, as it last told them."""
        reports = list(self._reports.values())
        engine = next((f": {r.description}" for r in reversed(reports) if r.description), "")
        counters = {key: sum(getattr(report, key) for report in reports) for key in _COUNTERS}
        adapters = tuple(dict.fromkeys(name for report in reports for name in report.adapters))
        status = ModelStatus(
            names, "remote", f"Ray Serve{engine}", running=running, adapters=adapters, **counters
        )
        return status if engine else replace(status, state="failed" if reports else "loading")
