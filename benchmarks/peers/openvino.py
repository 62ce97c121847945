"""OpenVINO as a peer. Its exporter holds transformers back, so it has its own environment."""

import dataclasses
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.inputs import model_path, prose_tokens
from benchmarks.peers import Work
from wasmllm.machine import cache_directory


class OpenVino:
    def __init__(self, threads: int) -> None:
        self._programs, self._threads = Path(sys.prefix, "openvino", "bin"), threads
        if not self._programs.exists():
            raise RuntimeError(f"OpenVINO is not in {self._programs}; `make bench` installs it")
        with self._side("describe") as ask:
            self.version, default = ask()
        self.precisions = sorted({default, "f32"})
        """Its default is bfloat16 where the processor has that, which is not always faster."""

    @contextmanager
    def generator(
        self, name: str, weights: str, precision: str, work: Work
    ) -> Iterator[Callable[[], float]]:
        settings = str(self._exported(name, weights)), precision, self._threads
        with self._side("generate", *settings, dataclasses.asdict(work)) as ask:
            yield lambda: float(ask(prose_tokens(work.prompt)))

    @contextmanager
    def encoder(self, file: str, tokenizer: str, precision: str) -> Iterator[Callable[..., Any]]:
        """It takes the arguments of `Encoder.rate`."""
        with self._side("embed", file, precision, self._threads, tokenizer) as ask:
            yield ask

    @contextmanager
    def _side(self, *job: object) -> Iterator[Callable[..., Any]]:
        command = [str(self._programs / "python"), "-m", f"{__name__}_side", json.dumps(job)]
        root, pipe = Path(__file__).parents[2], subprocess.PIPE
        with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as process:
            _answer(process)  # It is ready. Until then it would take cores from what is timed.
            yield functools.partial(_ask, process)

    def _exported(self, name: str, weights: str) -> Path:
        source, cache = model_path(name), cache_directory("benchmark-peers")
        directory = cache / f"{source.name}-{weights}-openvino-{self.version}"
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                exported = Path(scratch, "exported")
                command = [str(self._programs / "optimum-cli"), "export", "openvino"]
                command += ["--model", str(source), "--task", "text-generation-with-past"]
                subprocess.run([*command, "--weight-format", weights, str(exported)], check=True)
                exported.replace(directory)
        return directory


def _ask(process: subprocess.Popen[str], *arguments: object) -> Any:
    print(json.dumps(arguments), file=process.stdin, flush=True)
    return _answer(process)


def _answer(process: subprocess.Popen[str]) -> Any:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise RuntimeError("OpenVINO's process ended; its error is above")
    return json.loads(line)
