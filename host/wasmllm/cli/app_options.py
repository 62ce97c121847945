"""What `up`, `check` and `build` share: the manifests, and the values given to their apps."""

import logging
from collections.abc import Sequence
from pathlib import Path

import click

from wasmllm.cli.options import ConfigFlags
from wasmllm.config.manifest import DEFAULT_NAME, Manifest, apps_in, load_manifest
from wasmllm.config.runtime import DEFAULT_STATE_DIR, LOCAL_FILE, RuntimeConfig

logger = logging.getLogger(__name__)

manifests_option = click.option(
    "-f",
    "--from",
    "--file",
    "paths",
    type=click.Path(path_type=Path),
    multiple=True,
    help=f"An app's manifest or folder, or a folder of apps [default: {DEFAULT_NAME}]. May repeat.",
)
variables_option = click.option(
    "--variable",
    "variables",
    metavar="[APP.]NAME=VALUE",
    multiple=True,
    help="Set a variable; also NAME=@FILE, @FILE.toml or @FILE.json. May be repeated.",
)


def list_apps(paths: Sequence[Path]) -> list[Path]:
    """Each app's manifest or folder, as of now."""
    return [app for path in paths or [Path(DEFAULT_NAME)] for app in apps_in(path) or [path]]


def load_manifests(paths: Sequence[Path]) -> list[Manifest]:
    return [load_manifest(path) for path in list_apps(paths)]


def load_config(
    flags: ConfigFlags, paths: Sequence[Path], manifests: Sequence[Manifest]
) -> RuntimeConfig:
    """Models and limits are the whole host's, so they do not come from one app among several."""
    folders = {manifest.directory.resolve() for manifest in manifests}
    shared = next(filter(apps_in, paths), None)  # Its apps come and go, even if it has one today.
    folder = manifests[0].path.parent if len(folders) == 1 and not shared else Path()
    for other in sorted(folders - {folder.resolve()}):
        if not flags.file and (other / LOCAL_FILE).is_file():
            logger.warning(
                "%s is not read when apps share a host; name one config for them all with "
                "--runtime-config-file",
                other / LOCAL_FILE,
            )
    return flags.load(folder, (shared or manifests[0].directory) / DEFAULT_STATE_DIR)
