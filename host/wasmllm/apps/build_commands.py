"""The `build` commands of a manifest's components."""

import logging
import os
import subprocess
import sys
import sysconfig

from wasmllm.config.manifest import Manifest
from wasmllm.errors import ComponentError

logger = logging.getLogger(__name__)


def build_app(manifest: Manifest) -> None:
    """Run them in a shell, with this user's rights, and stop at the first that fails."""
    if not any(each.build for each in manifest.components.values()):
        logger.info("%s has no component with a `build` command", manifest.path)
    for name in manifest.components:
        build_component(manifest, name)


def build_component(manifest: Manifest, name: str) -> None:
    if (build := manifest.components[name].build) is None:
        return
    # Last, so that `wasmllm` is found outside its environment and hides none of the app's tools.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    folder = manifest.directory / build.workdir
    if not folder.is_dir():
        raise ComponentError(f"cannot build `{name}`: its `workdir` {folder} is not a folder")
    for command in [build.command] if isinstance(build.command, str) else build.command:
        logger.info("Building %s/%s: %s", manifest.name, name, command)
        status = subprocess.call(
            command, shell=True, cwd=folder, env={**os.environ, "PATH": path}, stdout=sys.stderr
        )
        if status != 0:
            raise ComponentError(
                f"cannot build `{name}`: `{command}` ended with status {status}; "
                "its own output is above"
            )
    source = manifest.components[name].source
    if isinstance(source, str) and not (manifest.directory / source).is_file():
        raise ComponentError(
            f"the build of `{name}` did not make {source}; check its output, and the `source`"
        )
