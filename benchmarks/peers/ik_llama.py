"""ik_llama.cpp as a peer, through a build's `llama-batched-bench`, which times itself."""

import re
import subprocess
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
        "-npp": work.prompt,
        "-ntg": work.steps,
        "-npl": work.streams,
    }
    command = [str(program), "--run-time-repack"]
    command += (str(word) for setting in settings.items() for word in setting)

    def rate() -> float:
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
        text = output.decode(errors="replace")
        # Four counts, then the prompt's seconds and rate, then the steps' seconds.
        row = re.search(r"^(?:\| *\d+ ){4}\| *([\d.]+) \|[^|]*\| *([\d.]+) ", text, re.MULTILINE)
        if not row:
            raise RuntimeError(f"{program} printed no times:\n{text[-2000:]}")
        return work.rate(float(row[1]), float(row[2]))

    yield rate
