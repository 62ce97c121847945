"""ik_llama.cpp as a peer, through a build's `llama-batched-bench`, which times itself."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.peers import Work


@contextmanager
def ready(program: Path, file: Path, threads: int, work: Work) -> Iterator[Callable[[], float]]:
    settings = {
        "--model": file,
        "--threads": threads,
        "--ctx-size": work.streams * (work.prompt + work.steps) + 256,
        "--flash-attn": "on",
        # Each sample is a new process. Its first row touches the buffers, and is not counted.
        "-npp": f"{min(work.prompt, 512)},{work.prompt}",
        "-ntg": work.steps,
        "-npl": work.streams,
    }
    command = [str(program), "--run-time-repack"]
    command += (str(word) for setting in settings.items() for word in setting)

    def rate() -> float:
        with tempfile.TemporaryDirectory() as scratch:  # It leaves a log where it runs.
            ran = subprocess.run(command, cwd=scratch, capture_output=True)
        text = (ran.stdout + ran.stderr).decode(errors="replace")
        # Four counts, then the prompt's seconds and rate, then the steps' seconds.
        rows = re.findall(r"^(?:\| *\d+ ){4}\| *([\d.]+) \|[^|]*\| *([\d.]+) ", text, re.MULTILINE)
        if len(rows) != 2:
            raise RuntimeError(f"{program} printed no times:\n{text[-2000:]}")
        return work.rate(*map(float, rows[1]))

    yield rate
