"""`wasmllm run`."""

from pathlib import Path

import click

from wasmllm.cli.options import ConfigFlags, assignments, config_options
from wasmllm.plugin import LlmPlugin


@click.command()
@click.argument("component", type=click.Path(path_type=Path))
@click.argument("arguments", nargs=-1)
@click.option(
    "--ai-model", "models", metavar="NAME", multiple=True, help="Grant a model. May be repeated."
)
@click.option(
    "--env",
    "environment",
    metavar="NAME=VALUE",
    multiple=True,
    callback=assignments,
    help="Give the guest an environment variable; it sees no others. May be repeated.",
)
@config_options
def run(
    component: Path,
    arguments: tuple[str, ...],
    models: tuple[str, ...],
    environment: dict[str, str],
    flags: ConfigFlags,
) -> int:
    """Run COMPONENT, a wasi:cli or preview 1 command. Put its ARGUMENTS after `--`."""
    with LlmPlugin(flags.load()) as plugin:
        return plugin.run(
            component,
            tenant=component.stem,
            models=models,
            arguments=arguments,
            environment=environment,
        )
