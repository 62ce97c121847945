"""Where models run: local worker processes, remote servers or Ray Serve."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

from wasmllm.backends.gate import Gate
from wasmllm.backends.local import LocalBackend
from wasmllm.calls import Backend
from wasmllm.config.compute import LocalCompute, RemoteCompute, RemoteServer
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.ledger import Ledgers


def open_backend(
    config: RuntimeConfig,
    trace_headers: Callable[[], Mapping[str, str]] = dict,
) -> Gate:
    """The back end that the config describes. Models load on first use, unless preloaded.

    `trace_headers` is called on the caller's thread, for each request to a remote server.
    """

    # Imported on demand, so that a host with local models starts without an HTTP client.
    def remote(server: RemoteServer, names: list[str]) -> Backend:
        from wasmllm.backends.remote import RemoteBackend

        return RemoteBackend(config, server, names, trace_headers)

    models, compute = config.tables.models, config.tables.llm_compute
    with ExitStack() as opened:
        by_name = {
            name: opened.enter_context(closing(remote(model.remote, [name])))
            for name, model in models.items()
            if model.remote is not None
        }
        default: Backend
        if isinstance(compute, LocalCompute):
            default = LocalBackend(config, compute.memory_budget_mib)
        elif isinstance(compute, RemoteCompute):
            default = remote(compute, [name for name in models if name not in by_name])
        else:
            from wasmllm.backends.ray import RayBackend

            default = RayBackend(config, compute)
        opened.pop_all()
    return Gate(default, by_name, Ledgers(config), is_local=isinstance(compute, LocalCompute))
