"""One run of one section."""

import importlib
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.report import Report, processor, table_row
from wasmllm.kernels.library import instruction_set
from wasmllm.machine import usable_cores


def run_section(name: str, rounds: int, file: Path, ik_llama: Path | None) -> None:
    """Results are saved as they come, so an interrupted run keeps what it measured."""
    section = importlib.import_module(f"benchmarks.sections.{name}")
    threads, started = usable_cores(), time.monotonic()
    times = "once" if rounds == 1 else f"{rounds} rounds"
    conditions = f"{processor()}, {instruction_set()}, {threads} threads, {times}"
    report = Report((section.__doc__ or name).splitlines()[0].rstrip("."), conditions, [])
    print(f"{name}: {report.title}", file=sys.stderr)
    file.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="wasmllm-bench-") as scratch:
        for result in section.run(Bench(rounds, threads, Path(scratch), ik_llama, report.notes)):
            print(table_row(result), file=sys.stderr)
            report.results.append(result)
            report.save(file)
    print(f"{name}: done in {time.monotonic() - started:.0f} s", file=sys.stderr)
