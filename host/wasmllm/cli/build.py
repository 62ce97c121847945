"""`wasmllm build`."""

from pathlib import Path

import click

from wasmllm.apps.build_commands import build_app
from wasmllm.building import build_guest
from wasmllm.cli.app_options import load_manifests, manifests_option
from wasmllm.logs import configure_logging


@click.command()
@click.argument("source", type=click.Path(path_type=Path), required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Where to write the component of SOURCE [default: beside it, as .wasm].",
)
@manifests_option
def build(source: Path | None, output: Path | None, paths: tuple[Path, ...]) -> None:
    """Run an app's build commands, or build the Python file SOURCE into a component."""
    configure_logging("info")
    if source is None:
        if output:
            raise click.UsageError("--output needs a SOURCE; an app's manifest names its outputs")
        for manifest in load_manifests(paths):
            build_app(manifest)
    elif paths or source.suffix == ".toml" or source.is_dir():
        raise click.UsageError("give either a Python file, or `-f` before each app")
    else:
        output = output or source.parent / f"{source.stem}.wasm"
        click.echo(f"Building {source}", err=True)
        build_guest(source, output)
        click.echo(f"Built {output}", err=True)
