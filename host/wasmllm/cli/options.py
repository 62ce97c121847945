"""The options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import click

from wasmllm.config.models import Dtype, Quantize
from wasmllm.config.runtime import DEFAULT_STATE_DIR, LOCAL_FILE, RuntimeConfig, load_runtime_config
from wasmllm.logs import configure_logging

Command = Callable[..., Any]

admin_option = click.option(
    "--admin-listen",
    metavar="HOST:PORT",
    help="Serve /metrics, /health, /ready and /status here, without asking for a key.",
)


def assignments(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    if not all(name and equals for name, equals, _ in split):
        raise click.BadParameter("write it as NAME=VALUE")
    return {name: value for name, _, value in split}


@dataclass(frozen=True)
class ConfigFlags:
    file: Path | None
    state_dir: Path | None
    overrides: dict[str, str]

    def load(
        self, folder: Path = Path(), default_state_dir: Path = DEFAULT_STATE_DIR
    ) -> RuntimeConfig:
        """If no file was named, `folder` may hold one."""
        return load_runtime_config(
            self.file or (folder / LOCAL_FILE if (folder / LOCAL_FILE).is_file() else None),
            state_dir=self.state_dir,
            default_state_dir=default_state_dir,
            overrides=self.overrides,
        )


def config_options(command: Command) -> Command:
    """Adds the config and logging flags, sets up logging, and passes `flags: ConfigFlags`."""

    @click.option(
        "--runtime-config-file",
        type=click.Path(path_type=Path),
        envvar="WASMLLM_RUNTIME_CONFIG_FILE",
        help=f"The TOML file that maps model names and sets limits [default: {LOCAL_FILE}].",
    )
    @click.option(
        "--state-dir", type=click.Path(path_type=Path), help="Where state lives [default: .spin]."
    )
    @click.option(
        "--dtype",
        type=click.Choice([*get_args(Dtype), "float", "half"]),
        help="Every model's floating-point type; turns automatic quantisation off.",
    )
    @click.option("--quantize", type=click.Choice(get_args(Quantize)), help="For every model.")
    @click.option("--device", help="Every model's torch device, such as cpu or cuda:0.")
    @click.option(
        "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"
    )
    @click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
    @functools.wraps(command)
    def with_flags(
        runtime_config_file: Path | None,
        state_dir: Path | None,
        log_level: str,
        log_format: str,
        **arguments: Any,
    ) -> Any:
        configure_logging(log_level, as_json=log_format == "json")
        chosen = {key: arguments.pop(key) for key in ("dtype", "quantize", "device")}
        overrides = {key: value for key, value in chosen.items() if value is not None}
        return command(flags=ConfigFlags(runtime_config_file, state_dir, overrides), **arguments)

    return with_flags
