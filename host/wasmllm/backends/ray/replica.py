"""What runs in each of Ray's replicas: the local back end, for one model."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from wasmllm.backends.calls import Call
from wasmllm.backends.local import LocalBackend
from wasmllm.config.runtime import RuntimeConfig, Tables
from wasmllm.engine.events import Ending, Progress, Request
from wasmllm.errors import InferenceError
from wasmllm.inference import Deadline, ModelStatus, Text, TokenizeRequest


@dataclass(frozen=True, slots=True)
class Farewell:
    """The last message of a call. The status rides along, so that no host has to poll for it."""

    ending: Ending
    replica: str
    status: list[ModelStatus]


class Replica:
    def __init__(self, tables: Tables) -> None:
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


def _next(call: Call) -> Progress | Ending:
    if (chunk := call.read(Deadline())) is not None:
        return Progress(chunk, call.usage)
    ending: Ending = call.result(Deadline())
    return ending
