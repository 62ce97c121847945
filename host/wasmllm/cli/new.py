"""`wasmllm new`."""

import shlex
from pathlib import Path

import click

from wasmllm.apps.scaffold import create_app


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
def new(name: Path) -> None:
    """Make a streaming chat app in the folder NAME."""
    create_app(name)
    click.echo(f"Made {name}. To run it:\n\n  cd {shlex.quote(str(name))}\n  wasmllm up --build")
