"""The apps of one host, and what each of their components is granted."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from wasmllm import http
from wasmllm.apps import outbound, variables
from wasmllm.apps.mounts import Mounts
from wasmllm.apps.sources import locate_source
from wasmllm.apps.state import State
from wasmllm.calls import Backend
from wasmllm.capabilities import llm, spin_http, state
from wasmllm.capabilities import variables as variables_capability
from wasmllm.config.manifest import Manifest
from wasmllm.config.manifest_tables import Component, StaticResponse
from wasmllm.config.runtime import LOCAL_FILE, RuntimeConfig
from wasmllm.errors import ConfigError, WasmllmError
from wasmllm.sandbox import Guest

INTERFACES = (
    *llm.INTERFACES,
    *state.INTERFACES,
    *variables_capability.INTERFACES,
    spin_http.INTERFACE,
)


@dataclass(frozen=True)
class Settings:
    """What the command line gives to every app."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)


class Deployment:
    """Making one checks everything but the components, and changes no state.

    Its `apps` can be compiled at once, and answer requests inside `running`.
    """

    def __init__(
        self, manifests: Sequence[Manifest], config: RuntimeConfig, settings: Settings
    ) -> None:
        names = [manifest.name for manifest in manifests]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"two apps are called `{repeated}`; give each its own name")
        self.limits = config.tables.limits
        self._manifests = manifests
        self.state = State(manifests, config)
        self.notices = [*config.notices, *_unused(settings.variables, manifests)]
        """What the operator should know: keys that are not honoured, files that are left out."""
        self.handlers: dict[str, http.Handler] = {}
        self._config = config
        self._settings = settings
        self._secrets = _secret_files(config)
        self.apps = [self._app(manifest) for manifest in manifests]

    @property
    def models(self) -> list[str]:
        components = (each for manifest in self._manifests for each in manifest.served.values())
        return sorted({name for component in components for name in component.ai_models})

    @contextmanager
    def running(self, backend: Backend) -> Iterator[None]:
        self._llm = llm.LlmCapability(backend)
        with ExitStack() as stack:
            self.state.open(stack)
            yield

    def _app(self, manifest: Manifest) -> http.App:
        self.notices += [f"{manifest.path}: {notice}" for notice in manifest.notices]
        with _located(str(manifest.path)):
            folders = self._dotenv_folders(manifest)
            values = variables.resolve(manifest, self._config, self._settings.variables, folders)
        handlers = {
            name: self._handler(manifest, name, component, values)
            for name, component in manifest.served.items()
        }
        self.handlers |= {f"{manifest.name}/{name}": each for name, each in handlers.items()}
        routes = [
            http.Route(pattern, handlers[target] if isinstance(target, str) else _static(target))
            for pattern, target in manifest.routes
        ]
        return http.App(manifest.name, routes, manifest.base)

    def _handler(
        self, manifest: Manifest, name: str, component: Component, values: Mapping[str, str]
    ) -> http.Handler:
        place = f"{manifest.path}: `component.{name}"
        with _located(f"{place}.variables`"):
            own = {key: variables.expand(text, values) for key, text in component.variables.items()}
        with _located(hosts_key := f"{place}.allowed_outbound_hosts`"):
            old = outbound.upgrade(component.allowed_http_hosts)
            entries = [*component.allowed_outbound_hosts, *old]
            hosts = outbound.AllowedHosts((x, variables.expand(x, values)) for x in entries)
        with _located(files_key := f"{place}.files`"):
            mounts = Mounts(manifest.directory, component, self._is_private)
        with _located(f"{place}`"):
            source = locate_source(manifest.directory, component)
        self.notices += [f"{hosts_key}: {notice}" for notice in hosts.notices]
        self.notices += [f"{files_key}: {notice}" for notice in mounts.notices]

        def provide(guest: Guest) -> None:
            app = manifest.name
            self._llm.provide(guest, app, component.ai_models)
            stores = self.state.granted(app, "key_value_store", component.key_value_stores)
            databases = self.state.granted(app, "sqlite_database", component.sqlite_databases)
            state.provide(guest, stores, databases)
            variables_capability.provide(guest, own)
            guest.provide(spin_http.SpinHttp(guest))

        return http.Handler(
            name,
            source,
            environment={**component.environment, **self._settings.environment},
            files=mounts.files,
            allows=hosts.allows,
            allows_self=hosts.allows_self,
            interfaces=INTERFACES,
            provide=provide,
        )

    def _dotenv_folders(self, manifest: Manifest) -> list[Path]:
        """Spin reads the working directory's, which must not be another app's."""
        here = Path.cwd().resolve()
        is_an_apps = any(each.directory.resolve() == here for each in self._manifests)
        return [manifest.directory] if is_an_apps else [manifest.directory, here]

    def _is_private(self, path: Path) -> bool:
        by_name = path.name in (variables.DOTENV, LOCAL_FILE)
        return by_name or path in self._secrets or self.state.is_private(path)


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except WasmllmError as error:
        raise type(error)(f"{place}: {error}") from None


def _static(response: StaticResponse) -> http.StaticResponse:
    headers = tuple((name, value.strip()) for name, value in response.headers.items())
    return http.StaticResponse(response.status_code, headers, response.body.encode())


def _secret_files(config: RuntimeConfig) -> set[Path]:
    named = (getattr(each, "dotenv_path", None) for each in config.tables.variables_provider)
    files = [config.file, *(config.resolve(path) for path in named if path)]
    return {Path(os.path.realpath(file)) for file in files if file}


def _unused(given: Mapping[str, str], manifests: Sequence[Manifest]) -> list[str]:
    declared = {
        key
        for each in manifests
        for name in each.variables
        for key in (name, f"{each.name}.{name}")
    }
    return [f"no app declares the variable `{name}`" for name in given if name not in declared]
