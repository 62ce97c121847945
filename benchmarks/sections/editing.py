"""Editing under --watch."""

import itertools
import shutil
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Result, seconds
from benchmarks.sections.serving import Server, serve
from tests.support.guests import ROOT

PATIENCE_SECONDS = 120
_FIRST_ROUTE = "    match request.method"


def run(bench: Bench) -> Iterator[Result]:
    """On the support assistant, which gains a route that tells its edition."""
    folder, editions = bench.scratch / "app", itertools.count()
    left_out = shutil.ignore_patterns(".spin", "*.wasm", "wasmllm.toml")
    shutil.copytree(ROOT / "examples/support-assistant", folder, ignore=left_out)
    original = (folder / "app.py").read_text()

    def edit(server: Server) -> None:
        text = f"edition {next(editions)}"
        route = f"    if request.path == '/edition':\n        return http.Response('{text}')\n"
        (folder / "app.py").write_text(original.replace(_FIRST_ROUTE, route + _FIRST_ROUTE))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            server.connection.request("GET", "/edition")
            if server.connection.getresponse().read() == text.encode():
                return
            time.sleep(0.05)
        raise RuntimeError("the edit never showed")

    with serve(folder, {}, "--watch") as server:
        [times] = bench.take_turns(partial(seconds, partial(edit, server)))
    yield Result("From saving a Python file to a response that shows it", "s", times, at_most=2)
