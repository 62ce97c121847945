"""What `up` reads at its start, and again for each reload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wasmllm.apps.build_commands import build_app
from wasmllm.apps.deployment import Deployment, Settings
from wasmllm.apps.variables import names_stream, read_flags
from wasmllm.apps.watching import Watch
from wasmllm.cli.app_options import list_apps, load_config, load_manifests
from wasmllm.cli.options import ConfigFlags
from wasmllm.config.manifest import DEFAULT_NAME, apps_in, locate_manifest
from wasmllm.config.runtime import reread_for_apps
from wasmllm.http import Router


@dataclass(frozen=True)
class Version:
    """Of all the host's apps."""

    deployment: Deployment
    router: Router


class AppSource:
    def __init__(
        self,
        paths: Sequence[Path],
        flags: ConfigFlags,
        variables: Sequence[str],
        environment: Mapping[str, str],
        *,
        watch: bool,
    ) -> None:
        # An app that loses its manifest must not come to count as a folder of apps.
        self._paths = [path if apps_in(path) else locate_manifest(path) for path in paths]
        self._variables, self._environment = variables, environment
        self._first = load_manifests(self._paths)
        """For the first `read`, since a manifest may come through a pipe."""
        self._streamed: dict[str, dict[str, str]] = {}
        self.config = load_config(flags, self._paths, self._first)
        """As it was at the start."""
        self.watch = Watch(self._settings) if watch else None

    def read(self, *, build: bool = False) -> Version:
        """Checks all but the components, and changes no state."""
        read = partial(load_manifests, self._paths)
        manifests = self.watch.build(read) if self.watch else self._first or read()
        self._first = []
        settings = Settings(self._read_variables(), self._environment)
        for manifest in manifests if build and not self.watch else ():
            build_app(manifest)
        deployment = Deployment(manifests, reread_for_apps(self.config), settings)
        return Version(deployment, Router(manifests))

    def _read_variables(self) -> dict[str, str]:
        values: dict[str, str] = {}
        for flag in self._variables:
            given = self._streamed[flag] if flag in self._streamed else read_flags([flag])
            if names_stream(flag):
                self._streamed[flag] = given
            values |= given
        return values

    def _settings(self) -> list[Path]:
        manifests = [x / DEFAULT_NAME if x.is_dir() else x for x in list_apps(self._paths)]
        return [*manifests, *filter(None, [self.config.file])]
