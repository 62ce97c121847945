"""`wasmllm build`."""

from pathlib import Path

import click

from wasmllm.building import build_guest


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Where to write the component [default: beside SOURCE, as .wasm].",
)
def build(source: Path, output: Path | None) -> None:
    """Build the Python file SOURCE into a component."""
    output = output or source.parent / f"{source.stem}.wasm"
    click.echo(f"Building {source}", err=True)
    build_guest(source, output)
    click.echo(f"Built {output}", err=True)
