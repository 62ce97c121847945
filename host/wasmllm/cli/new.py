"""`wasmllm new`."""

import shlex
from pathlib import Path

import click

from wasmllm.apps.scaffold import LANGUAGES, create_app


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
@click.option("--language", type=click.Choice(LANGUAGES), default="python", show_default=True)
def new(name: Path, language: str) -> None:
    """Make a streaming chat app in the folder NAME."""
    create_app(name, language)
    click.echo(f"Made {name}. To run it:\n\n  cd {shlex.quote(str(name))}\n  wasmllm up --build")
