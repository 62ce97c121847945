"""Our side of the benchmarks: `wasmllm up` with a real guest, and a client that costs little."""

import http.client
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.harness import Bench
from benchmarks.inputs import END_TOKENS, model_path
from tests.support import guests

Models = Mapping[str, Mapping[str, Any]]
"""The `[models]` tables of a runtime config."""

WASMLLM = (sys.executable, "-m", "wasmllm")


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    generated_tokens: int
    first_seconds: float
    """From the request to the first text."""
    seconds: float

    @property
    def decode_rate(self) -> float:
        return (self.generated_tokens - 1) / (self.seconds - self.first_seconds)


@dataclass(frozen=True)
class Host:
    port: int
    process: psutil.Process
    tenant: str

    def generate(self, model: str, prompt: object, max_tokens: int, **options: object) -> Answer:
        """By default it samples as the SDK does, and may not end early."""
        call = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "banned": END_TOKENS}
        start = time.perf_counter()
        with self._post("/generate", call | options) as response:
            body = response.read1()
            first = time.perf_counter()
            body += response.read()
        text, _, usage = body.decode().rpartition("\0")
        prompt_tokens, generated = json.loads(usage)
        return Answer(text, prompt_tokens, generated, first - start, time.perf_counter() - start)

    def stream(self, model: str, prompt: str, max_tokens: int, token: int) -> Iterator[bytes]:
        """One token over and over, as it arrives."""
        call = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "banned": END_TOKENS}
        with self._post("/generate", call | {"forced": [token]}) as response:
            yield from iter(response.read1, b"")

    def generate_together(self, model: str, prompts: Sequence[str], tokens: int) -> list[Answer]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.generate(model, prompt, tokens), prompts))

    def embed(self, model: str, texts: Sequence[str]) -> NDArray[np.float32]:
        with self._post("/embed", {"model": model, "texts": texts}) as response:
            return np.frombuffer(response.read(), np.float32).reshape(len(texts), -1)

    def post(self, path: str, call: object) -> bytes:
        with self._post(path, call) as response:
            return response.read()

    @contextmanager
    def _post(self, path: str, call: object) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            headers = {"host": f"{self.tenant}.localhost"}
            connection.request("POST", path, json.dumps(call).encode(), headers)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {response.read()!r}")
            yield response


def model(name: str, **settings: object) -> dict[str, Any]:
    """A table for one of the benchmarks' models. Speculation is off unless it is asked for."""
    return {"path": str(model_path(name)), "speculation": False, **settings}


def write_config(bench: Bench, models: Models) -> Path:
    lines = []
    for name, settings in models.items():
        lines.append(f'[models."{name}"]')
        threads = {} if "base" in settings else {"threads": bench.threads}
        for key, value in {**threads, **settings}.items():
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    file = bench.scratch / "runtime-config.toml"
    file.write_text("\n".join([*lines, "[limits]", "request_timeout_seconds = 600"]), "utf-8")
    return file


def built_guest(bench: Bench, name: str) -> Path:
    component = bench.scratch / f"{name}.wasm"
    if not component.exists():
        shutil.copy(guests.built(f"benchmarks/guests/{name}/app.py"), component)
    return component


@contextmanager
def serve(
    bench: Bench,
    models: Models,
    weights: Mapping[str, int] | None = None,
    flags: Sequence[str] = (),
) -> Iterator[Host]:
    """One app for each tenant that has a weight. The host that is given speaks as the first."""
    weights, log = weights or {"benchmark": 1}, bench.scratch / "host.log"
    config = write_config(bench, models)
    command = [*WASMLLM, "up", "--listen", "127.0.0.1:0", "--runtime-config-file", str(config)]
    command += flags
    for tenant, weight in weights.items():
        manifest = bench.scratch / f"{tenant}.toml"
        manifest.write_text(
            f'spin_manifest_version = 2\napplication = {{ name = "{tenant}" }}\n'
            '[[trigger.http]]\nroute = "/..."\ncomponent = "server"\n'
            f'[component.server]\nsource = "{built_guest(bench, "server").name}"\n'
            f"ai_models = {json.dumps(list(models))}\n"
        )
        with config.open("a") as file:
            file.write(f"\n[tenants.{tenant}]\nweight = {weight}")
        command += ["-f", str(manifest)]
    with running(command, log, next(iter(weights))) as host:
        yield host


@contextmanager
def running(command: Sequence[str], log: Path, tenant: str) -> Iterator[Host]:
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            while not (found := re.search(r"Serving http://[\d.]+:(\d+)\s", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"wasmllm up ended:\n{log.read_text()}")
                time.sleep(0.05)
            yield Host(int(found[1]), psutil.Process(process.pid), tenant)
        finally:
            process.terminate()


def worker_of(host: psutil.Process) -> psutil.Process:
    """The process of a host's one loaded model."""
    return max(host.children(), key=lambda child: child.memory_info().rss)


def peak_bytes(process: psutil.Process) -> int:
    """The most that has been resident, mapped files included. Only Linux tells."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
