"""Models on other servers, by Spin's remote protocol or OpenAI's API."""

import functools
from collections.abc import Callable, Mapping

from wasmllm.backends.relay import Relay, Report
from wasmllm.backends.remote.client import Client
from wasmllm.backends.remote.openai import OpenAiProtocol
from wasmllm.backends.remote.replies import matrix
from wasmllm.backends.remote.spin import SpinProtocol
from wasmllm.calls import Call
from wasmllm.config.compute import RemoteServer
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.inference import Embeddings, EmbedRequest, ModelStatus, Request, Result, Usage


class RemoteBackend:
    """One server. Expects requests that have passed the `Gate`."""

    def __init__(
        self,
        config: RuntimeConfig,
        server: RemoteServer,
        names: list[str],
        trace_headers: Callable[[], Mapping[str, str]],
    ) -> None:
        self._config = config
        self._names = names
        self._trace_headers = trace_headers
        self._client = Client(server)
        self._protocol = (OpenAiProtocol if server.api_type == "open_ai" else SpinProtocol)(server)
        self._description = f"{self._protocol.title} at {server.address}"
        self._relay = Relay(config)

    def submit(self, request: Request[Result]) -> Call[Result]:
        post = self._protocol.prepare(request, self._config.model(request.model))
        send = functools.partial(self._client.send, post, request.model, self._trace_headers())
        is_empty = isinstance(request, EmbedRequest) and not request.texts
        return self._relay.start(request, _no_vectors if is_empty else send)

    def models(self) -> list[str]:
        return self._names

    def status(self) -> list[ModelStatus]:
        return [
            ModelStatus((name,), "remote", self._description, running=self._relay.running(name))
            for name in self._names
        ]

    def close(self) -> None:
        self._relay.close(self._client.close)


async def _no_vectors(_: Report) -> Embeddings:
    """Most servers refuse an empty list, which a local model takes."""
    return Embeddings(matrix([], 0), Usage())
