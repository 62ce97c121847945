"""`wasmllm status`."""

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta

import click
import httpx
import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from wasmllm.config import secrets
from wasmllm.errors import WasmllmError
from wasmllm.inference import ModelStatus

_KEY_VARIABLE = "WASMLLM_API_KEY"
_PATIENCE_SECONDS = 10
_WHERE = "give the address of `wasmllm serve`, or the --admin-listen address of `wasmllm up`"


class _Status(msgspec.Struct):
    version: str
    uptime_seconds: int
    memory_bytes: int
    models: list[ModelStatus]
    tenants: dict[str, dict[str, int]]


@click.command()
@click.argument("address", default="127.0.0.1:8000")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(address: str, as_json: bool) -> None:
    """Show the models, memory and tenants of the host at ADDRESS [default: 127.0.0.1:8000].

    ADDRESS is that of `serve`, or the --admin-listen address of `up`. If a key is needed, put it
    in WASMLLM_API_KEY.
    """
    report = _fetch(address)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
        return
    uptime, memory = timedelta(seconds=report.uptime_seconds), decimal(report.memory_bytes)
    click.echo(f"wasmllm {report.version}, up {uptime}, {memory} without its models")
    _print_table(
        ("Model", "State", "Memory", "Running", "Queued", "KV pages", "Runs as"),
        map(_model_row, report.models),
    )
    totals = ("in_flight", "requests", "errors", "prompt_tokens", "generated_tokens")
    _print_table(
        ("Tenant", *(total.replace("_", " ").capitalize() for total in totals)),
        ((name, *(row.get(key, 0) for key in totals)) for name, row in report.tenants.items()),
    )


def _fetch(address: str) -> _Status:
    url = (address if "://" in address else f"http://{address}").rstrip("/")
    key = secrets.checked(os.environ.get(_KEY_VARIABLE, ""), _KEY_VARIABLE)
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        response = httpx.get(
            f"{url}/status",
            headers=headers,
            timeout=_PATIENCE_SECONDS,
            trust_env=url.startswith("https"),
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise WasmllmError(f"no host answers at {address} ({error}); {_WHERE}") from None
    if response.status_code in (401, 403):
        raise WasmllmError(
            f"{address} needs the key of a tenant with `admin = true`; put it in {_KEY_VARIABLE}"
        )
    try:
        return msgspec.json.decode(response.content, type=_Status)
    except msgspec.DecodeError:
        raise WasmllmError(f"{address} does not tell a wasmllm host's status; {_WHERE}") from None


def _model_row(model: ModelStatus) -> Sequence[object]:
    memory = decimal(model.memory_bytes) if model.memory_bytes else "-"
    pages = f"{model.kv_pages_used}/{model.kv_pages_total}" if model.kv_pages_total else "-"
    names = ", ".join(model.names)
    runs_as = model.description
    if model.adapters:
        runs_as += f"; adapters loaded: {len(model.adapters)} ({decimal(model.adapter_bytes)})"
    return names, model.state, memory, model.running, model.queued, pages, runs_as


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print()
    console.print(table if table.rows else f"No {headings[0].lower()} has been used yet.")
