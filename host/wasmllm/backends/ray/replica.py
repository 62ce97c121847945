"""What runs in each of Ray's replicas: the local back end, for one model."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ray
from ray.serve._private import replica as serve_replica

from wasmllm.backends.calls import Call
from wasmllm.backends.local import LocalBackend
from wasmllm.config.runtime import RuntimeConfig, Tables
from wasmllm.engine.events import Ending, Progress, Request
from wasmllm.errors import InferenceError
from wasmllm.inference import Deadline, ModelStatus, Text, TokenizeRequest

_LOOPBACK = "127.0.0.1"
_ADD_PORT = "add_port_to_grpc_server"


@dataclass(frozen=True, slots=True)
class Farewell:
    """The last message of a call. The status rides along, so that no host has to poll for it."""

    ending: Ending
    replica: str
    status: list[ModelStatus]


class Replica:
    def __init__(self, tables: Tables) -> None:
        _keep_to_loopback()
        [(name, settings)] = tables.models.items()
        self._id = uuid.uuid4().hex
        self._backend = LocalBackend(RuntimeConfig(tables))
        self._readers = ThreadPoolExecutor(2 * settings.request_places)
        # Ray sends no request until this returns. A failed load is told to each caller.
        with contextlib.suppress(InferenceError):
            warm_up = TokenizeRequest(model=name, tenant="", prompt=Text(""))
            self._backend.submit(warm_up).result(Deadline())

    async def run(self, request: Request) -> AsyncIterator[Progress | Farewell]:
        loop = asyncio.get_running_loop()
        try:
            with contextlib.closing(self._backend.submit(request)) as call:
                while isinstance(
                    news := await loop.run_in_executor(self._readers, _next, call), Progress
                ):
                    yield news
        except InferenceError as error:
            news = error
        yield Farewell(news, self._id, self._backend.status())


def _keep_to_loopback() -> None:
    """Serve gives each replica a port on every interface, even on a node that has only loopback.

    There is no setting for it. The port is opened after the replica's constructor has returned.
    """
    if ray.util.get_node_ip_address() == _LOOPBACK and hasattr(serve_replica, _ADD_PORT):
        add_port = getattr(serve_replica, _ADD_PORT)
        setattr(serve_replica, _ADD_PORT, lambda server, _: add_port(server, f"{_LOOPBACK}:0"))


def _next(call: Call) -> Progress | Ending:
    if (chunk := call.read(Deadline())) is not None:
        return Progress(chunk, call.usage)
    ending: Ending = call.result(Deadline())
    return ending
