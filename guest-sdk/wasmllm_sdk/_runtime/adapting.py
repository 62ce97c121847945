"""Changes to libraries that expect sockets, TLS or threads, each made as it is imported."""

import contextvars
import errno
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

Adapt = Callable[[Any], object]

_NO_SOCKETS = (
    "a guest has no sockets; an HTTP app reaches its `allowed_outbound_hosts` with urllib, "
    "requests, httpx or `http.fetch`"
)


def install(has_http: bool, time_zones: str) -> None:
    adaptations: dict[str, Adapt] = {
        "anyio": _anyio,
        "asyncio": partial(_delegate, "_runtime.loop", "adapt_asyncio"),
        "concurrent.futures.thread": _thread_pools,
        "socket": _sockets,
        "zoneinfo": lambda zoneinfo: zoneinfo.reset_tzpath([time_zones]),
        # They import these in every request, which would compile them in every request.
        "requests": partial(_preload, ["netrc", "encodings.idna"]),
        "werkzeug": partial(_preload, ["encodings.idna"]),
    }
    if has_http:
        adaptations |= {
            "http.client": partial(_delegate, "http._connections", "adapt_http_client"),
            "urllib.request": partial(_delegate, "http._connections", "adapt_urllib"),
            "urllib3.connection": partial(_delegate, "http._connections", "adapt_urllib3"),
            "httpx": partial(_delegate, "http._httpx", "adapt"),
        }
    for name in adaptations.keys() & sys.modules.keys():
        adaptations[name](sys.modules[name])
    sys.meta_path.insert(0, _Finder(adaptations))


class _Finder:
    def __init__(self, adaptations: Mapping[str, Adapt]) -> None:
        self._adaptations = adaptations

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "ssl":
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("tls.py"))
        found = PathFinder.find_spec(name, path) if name in self._adaptations else None
        if found and found.origin:
            found.loader = _Loader(name, found.origin, self._adaptations[name])
        return found


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, adapt: Adapt) -> None:
        super().__init__(name, path)
        self._adapt = adapt

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._adapt(module)


def _delegate(module: str, function: str, library: ModuleType) -> None:
    """An app pays only for the adapters of the libraries that it uses."""
    getattr(importlib.import_module(f"wasmllm_sdk.{module}"), function)(library)


def _preload(names: Sequence[str], _: ModuleType) -> None:
    for name in names:
        importlib.import_module(name)


def _sockets(socket: Any) -> None:
    """Left to reach the host, any of these would stop the guest."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise PermissionError(errno.EACCES, _NO_SOCKETS)

    def resolve(*args: object, **kwargs: object) -> NoReturn:
        raise socket.gaierror(errno.EACCES, _NO_SOCKETS)

    socket.socket.__init__ = socket.socketpair = refuse
    socket.getaddrinfo = socket.getnameinfo = socket.gethostbyaddr = resolve
    socket.gethostbyname = socket.gethostbyname_ex = resolve


def _thread_pools(thread: Any) -> None:
    """There is one thread, so a job runs when it is submitted."""
    from concurrent.futures import Future

    def submit(_: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    thread.ThreadPoolExecutor.submit = submit


def _anyio(_: ModuleType) -> None:
    """Starlette gives plain functions, iterators and files to anyio's own threads."""
    import asyncio

    async def run(function: Callable[..., Any], args: Sequence[Any], *_: Any, **__: Any) -> Any:
        in_context = partial(contextvars.copy_context().run, function, *args)
        return await asyncio.get_running_loop().run_in_executor(None, in_context)

    backend = importlib.import_module("anyio._backends._asyncio").backend_class
    backend.run_sync_in_worker_thread = staticmethod(run)
    importlib.import_module("anyio.to_thread")
