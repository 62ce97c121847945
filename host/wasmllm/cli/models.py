"""`wasmllm models`: list, pull, verify and remove."""

from typing import TYPE_CHECKING

import click
import msgspec

from wasmllm.cli.options import ConfigFlags, config_options
from wasmllm.errors import ModelError
from wasmllm.machine import usable_cores
from wasmllm.models import inventory
from wasmllm.store.catalog import Catalog

if TYPE_CHECKING:
    from wasmllm.models.verification import Figure

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def models() -> None:
    """Manage model directories."""


@models.command("list")
@_json_option
@config_options
def list_models(flags: ConfigFlags, as_json: bool) -> None:
    """Show each model's name, and how it would run."""
    config = flags.load()
    entries = inventory.confirm(config, inventory.describe_each(config, Catalog(config).names()))
    if as_json:
        _print_json(entries)
    elif not entries:
        click.echo(
            f"There are no models in {config.models_dir} or the runtime config. Try:\n"
            "  wasmllm models pull HuggingFaceTB/SmolLM2-360M-Instruct --name llama2-chat",
            err=True,
        )
    else:
        _print_table([("NAME", "KIND", "SIZE", "RUNS AS", "SOURCE"), *map(_row, entries)])
        for entry in entries:
            for note in filter(None, (entry.problem, entry.why_not_native, entry.notice)):
                click.echo(f"{entry.name}: {note}", err=True)


@models.command()
@click.argument("repository")
@click.option("--name", help="The name that guests ask for [default: the repository's own].")
@config_options
def pull(flags: ConfigFlags, repository: str, name: str | None) -> None:
    """Download a Hugging Face REPOSITORY (owner/name or owner/name@revision).

    A tag after it, as in owner/name:Q4_K_M, chooses a GGUF file. Run it again to resume, update
    or repair. For a model with `hub` in the runtime config, its name will do.
    """
    from wasmllm.cli.progress import pull_with_progress

    repository, name, target = inventory.destination(flags.load(), repository, name)
    pull_with_progress(repository, target)
    click.echo(f"{name} is ready in {target}")


@models.command()
@click.argument("name")
@_json_option
@config_options
def verify(flags: ConfigFlags, name: str, as_json: bool) -> None:
    """Compare a model, as it would be served, with transformers in float32."""
    from wasmllm.models import verification

    config = flags.load()
    inventory.refuse_adapter(config, name, "verify that model in its place")
    settings = config.model(name)
    source = inventory.locate(config, name)
    verdict = verification.verify(source, settings.precision, settings.threads or usable_cores())
    if as_json:
        figures = {
            figure.name.lower().replace(" ", "_"): figure.value for figure in verdict.figures
        }
        report = {"name": name, "runs_as": verdict.description, "passed": verdict.passes, **figures}
        _print_json(report)
    else:
        click.echo(f"{name}: {verdict.description}")
        _print_table([("", *_cells(figure)) for figure in verdict.figures])
    if not verdict.passes:
        repack = (
            f"delete {verdict.packed_file} to pack it again, or " if verdict.packed_file else ""
        )
        fault = "does not match its float32 reference"
        if verdict.damaged:
            fault = f"has wrong packed weights for `{verdict.damaged}`"
        raise ModelError(f'{name} {fault}; {repack}serve it with `dtype = "float32"`')


@models.command()
@click.argument("name")
@config_options
def remove(flags: ConfigFlags, name: str) -> None:
    """Delete a downloaded model. A `path` in the runtime config is never deleted."""
    click.echo(f"removed {inventory.remove(flags.load(), name)}")


def _row(entry: inventory.Entry) -> tuple[str, ...]:
    size = "-" if entry.weight_bytes is None else f"{entry.weight_bytes / 1e6:,.0f} MB"
    state = entry.runs_as or entry.state.replace("-", " ")
    return entry.name, entry.kind or "-", size, state, entry.source


def _cells(figure: "Figure") -> tuple[str, ...]:
    if figure.at_most is None and figure.at_least is None:
        return figure.name, f"{figure.value:,.1f}", "", ""
    bound = f"at most {figure.at_most}" if figure.at_most else f"at least {figure.at_least}"
    return figure.name, f"{figure.value:.5f}", bound, "ok" if figure.passes else "FAILED"


def _print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def _print_table(rows: list[tuple[str, ...]]) -> None:
    """Plain and never wrapped, so that it can be piped to other tools."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
