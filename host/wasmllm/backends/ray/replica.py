"""What runs in each of Ray's replicas: the local back end, for one model and its adapters."""

import contextlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.serve._private import replica as serve_replica

from wasmllm.backends.local import LocalBackend
from wasmllm.calls import Deadline
from wasmllm.config.runtime import RuntimeConfig, Tables
from wasmllm.errors import InferenceError
from wasmllm.inference import Ending, ModelStatus, Progress, Request, Text, TokenizeRequest

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Farewell:
    """The last message of a call. The status rides along, so that no host has to poll for it."""

    ending: Ending
    replica: str
    status: list[ModelStatus]


class Replica:
    def __init__(self, tables: Tables) -> None:
        _keep_to_loopback()
        name = next(iter(tables.models))  # Its draft and adapters follow it.
        self._id = uuid.uuid4().hex
        self._backend = LocalBackend(RuntimeConfig(tables))
        # Ray sends no request until this returns. A failed load is told to each caller.
        with contextlib.suppress(InferenceError):
            warm_up = TokenizeRequest(model=name, tenant="", prompt=Text(""))
            self._backend.submit(warm_up).result(Deadline())

    async def run(self, request: Request[Any]) -> AsyncIterator[Progress | Farewell]:
        ending: Ending
        try:
            with contextlib.closing(self._backend.submit(request)) as call:
                while (chunk := await call.aread(Deadline())) is not None:
                    yield Progress(chunk, call.usage)
                ending = await call.aresult(Deadline())
        except InferenceError as error:
            ending = error
        yield Farewell(ending, self._id, self._backend.status())


def _keep_to_loopback() -> None:
    """Serve gives each replica a port on every interface, even on a node that has only loopback.

    There is no setting for it. The port is opened after the replica's constructor has returned.
    """
    if ray.util.get_node_ip_address() != _LOOPBACK:
        return
    if (add_port := getattr(serve_replica, "add_port_to_grpc_server", None)) is None:
        raise RuntimeError(
            f"wasmllm cannot keep the replicas of Ray {ray.__version__} to loopback; install "
            "Ray 2.61, or set `address` to a cluster that you have secured"
        )
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{_LOOPBACK}:0")
