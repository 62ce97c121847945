"""What `up` reads at its start, and again for each reload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wasmllm.apps.build_commands import build_app
from wasmllm.apps.deployment import Deployment, Settings
from wasmllm.apps.variables import read_flags
from wasmllm.apps.watching import Watch
from wasmllm.cli.app_options import list_apps, load_config, load_manifests
from wasmllm.cli.options import ConfigFlags
from wasmllm.config.manifest import DEFAULT_NAME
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
        self._paths, self._variables, self._environment = paths, variables, environment
        self.config = load_config(flags, paths, load_manifests(paths))
        """As it was at the start."""
        self.watch = Watch(self._settings) if watch else None

    def read(self, *, build: bool = False) -> Version:
        """Checks all but the components, and changes no state."""
        read = partial(load_manifests, self._paths)
        manifests = self.watch.build(read) if self.watch else read()
        settings = Settings(read_flags(self._variables), self._environment)
        for manifest in manifests if build and not self.watch else ():
            build_app(manifest)
        deployment = Deployment(manifests, reread_for_apps(self.config), settings)
        return Version(deployment, Router(manifests))

    def _settings(self) -> list[Path]:
        manifests = [x / DEFAULT_NAME if x.is_dir() else x for x in list_apps(self._paths)]
        return [*manifests, *filter(None, [self.config.file])]
