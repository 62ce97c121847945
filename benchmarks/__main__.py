"""Runs sections of the benchmark, each in a process of its own, and reports on them."""

import multiprocessing
import pkgutil
import sys
from pathlib import Path

import click

from benchmarks import sections
from benchmarks.report import Report, draw_chart, markdown, update_page
from benchmarks.running import run_section

ROOT = Path(__file__).parent.parent
FIRST = ("generation", "embeddings", "quality", "speculation", "footprint", "scaling")


def _section_names() -> list[str]:
    found = {module.name for module in pkgutil.iter_modules(sections.__path__)}
    return [*(name for name in FIRST if name in found), *sorted(found.difference(FIRST))]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(_section_names()))
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(min=1))
@click.option("--output", default=ROOT / "build" / "benchmarks", type=click.Path(path_type=Path))
@click.option("--saved", is_flag=True, help="Measure nothing; report the results in --output.")
@click.option("--docs", is_flag=True, help="Put the results into the manual too.")
@click.option(
    "--ik-llama",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="The llama-batched-bench of a build of ik_llama.cpp, to time as one more peer.",
)
def main(
    names: tuple[str, ...],
    rounds: int,
    output: Path,
    saved: bool,
    docs: bool,
    ik_llama: Path | None,
) -> None:
    """Measure the named sections, or all of them."""
    output.mkdir(parents=True, exist_ok=True)
    files = {name: output / f"{name}.json" for name in _section_names()}
    chosen, failed = list(names or files), []
    for name in () if saved else chosen:
        # No section inherits another's memory, threads or crash.
        process = multiprocessing.get_context("spawn").Process(
            target=run_section, args=(name, rounds, files[name], ik_llama)
        )
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)

    for name in chosen:
        if not files[name].exists():
            continue
        report, chart = Report.load(files[name]), output / f"{name}.svg"
        click.echo(markdown(report))
        if draw_chart(report, chart):
            click.echo(f"The chart is {chart}", err=True)
        if docs and name not in failed:
            update_page(ROOT / "docs" / "performance.md", name, report)
    if failed:
        sys.exit(f"These sections did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
