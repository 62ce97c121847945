"""`wasmllm run`."""

from pathlib import Path

import click

from wasmllm.cli.options import ConfigFlags, config_options
from wasmllm.plugin import LlmPlugin


def _variables(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    if not all(name and equals for name, equals, _ in split):
        raise click.BadParameter("write it as NAME=VALUE")
    return {name: value for name, _, value in split}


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
    callback=_variables,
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
    """Run the wasi:cli COMPONENT. Put its ARGUMENTS after `--`."""
    with LlmPlugin(flags.load()) as plugin:
        return plugin.run(
            component,
            tenant=component.stem,
            models=models,
            arguments=arguments,
            environment=environment,
        )
