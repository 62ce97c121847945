"""Downloading a model behind a progress bar."""

from pathlib import Path

import click
from rich import console, progress

from wasmllm.store import hub


def pull_with_progress(repository: str, target: Path) -> None:
    """Shows nothing if there is nothing to fetch."""
    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
    )
    task = bar.add_task(repository)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if not bar.live.is_started:
            click.echo(f"pulling {repository}", err=True)
            bar.start()

    try:
        hub.pull(repository, target, show)
    finally:
        if bar.live.is_started:
            bar.stop()
