"""The apps of one host, and what each of their components is granted."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from wasmllm.apps import outbound, variables
from wasmllm.apps.mounts import Mounts
from wasmllm.apps.sources import locate_source
from wasmllm.apps.state import State
from wasmllm.capabilities import Grants
from wasmllm.config.manifest import Job, Manifest
from wasmllm.config.manifest_tables import Component
from wasmllm.config.runtime import LOCAL_FILE, RuntimeConfig
from wasmllm.errors import ConfigError, WasmllmError
from wasmllm.sandbox import RUN
from wasmllm.wasi import filesystem
from wasmllm.wasi.http import HANDLERS

logger = logging.getLogger(__name__)

HANDLE_CRON = ("handle-cron-event", "handle-cron-event")

TimeLimit = Literal["request_timeout_seconds", "cron_timeout_seconds"]


@dataclass(frozen=True)
class Settings:
    """What the command line gives to every app."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ComponentPlan:
    source: Path
    exports: Sequence[Sequence[tuple[str, str]]]
    """For each of its triggers, the interfaces and functions of which it needs one."""
    grants: Grants
    wagi_argv: str | None = None
    timeout_seconds: float = math.inf


@dataclass(frozen=True, eq=False)
class AppPlan:
    name: str
    components: Mapping[str, ComponentPlan]
    jobs: Sequence[Job] = ()


class Deployment:
    """For a `Host` to open. Making one checks all but the components, and changes no state."""

    def __init__(
        self, manifests: Sequence[Manifest], config: RuntimeConfig, settings: Settings
    ) -> None:
        names = [manifest.name for manifest in manifests]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"two apps are called `{repeated}`; give each its own name")
        if (places := config.tables.limits.max_concurrent_requests) < len(names):
            raise ConfigError(
                f"`limits.max_concurrent_requests` ({places}) is too few for {len(names)} apps; "
                "raise it"
            )
        self._manifests = manifests
        self.state = State(manifests, config)
        self._notices = [*config.notices, *_unused(settings.variables, manifests)]
        """What the operator should know: keys that are not honoured, files that are left out."""
        self._config = config
        self._settings = settings
        self._secrets = _secret_files(config)
        self.apps = [self._app(manifest) for manifest in manifests]
        for notice in self._notices:
            logger.warning("%s", notice)

    @property
    def models(self) -> list[str]:
        components = (each for manifest in self._manifests for each in manifest.served.values())
        return sorted({name for component in components for name in component.ai_models})

    def _app(self, manifest: Manifest) -> AppPlan:
        self._notices += [f"{manifest.path}: {notice}" for notice in manifest.notices]
        with _located(str(manifest.path)):
            folders = self._dotenv_folders(manifest)
            values = variables.resolve(manifest, self._config, self._settings.variables, folders)
        components = {
            name: self._component(manifest, name, component, values)
            for name, component in manifest.served.items()
        }
        return AppPlan(manifest.name, components, manifest.jobs)

    def _component(
        self, manifest: Manifest, name: str, component: Component, values: Mapping[str, str]
    ) -> ComponentPlan:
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
        self._notices += [f"{hosts_key}: {notice}" for notice in hosts.notices]
        self._notices += [f"{files_key}: {notice}" for notice in mounts.notices]
        grants = Grants(
            models=frozenset(component.ai_models),
            environment={**component.environment, **self._settings.environment},
            files=filesystem.mount(mounts.files),
            variables=own,
            key_value_stores=component.key_value_stores,
            sqlite_databases=component.sqlite_databases,
            allows=hosts.allows,
            allows_self=hosts.allows_self,
        )
        argv = manifest.wagi.get(name)
        triggers: dict[TimeLimit, Sequence[tuple[str, str]]] = {}
        if name in manifest.triggered:
            triggers["request_timeout_seconds"] = HANDLERS if argv is None else [RUN]
        if any(job.component == name for job in manifest.jobs):
            triggers["cron_timeout_seconds"] = [HANDLE_CRON]
        timeout = manifest.timeouts.get(name, math.inf)
        self._notices += [
            f"{place}.tool.wasmllm.timeout_seconds` is cut to `limits.{key}` ({most:g}); raise that"
            for key in triggers
            if (most := getattr(self._config.tables.limits, key)) < timeout < math.inf
        ]
        return ComponentPlan(source, [*triggers.values()], grants, argv, timeout)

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
