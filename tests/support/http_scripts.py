"""Runs a test's function inside a real guest of `wasmllm up`; see http_guest/app.py."""

import ast
import functools
import hashlib
import inspect
import json
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from tests.support.guests import CACHE, ROOT

SOURCE = Path(__file__).parent / "http_guest"


@functools.cache
def scripted_guest():
    """Built on the raw bindings, so that it can break the rules that the SDK keeps."""
    digest = hashlib.sha256(version("componentize-py").encode())
    wit = ROOT / "wit"
    inputs = [SOURCE / "app.py", SOURCE / "world.wit", wit / "llm.wit", *wit.glob("deps/wasi-*/*")]
    for file in sorted(inputs):
        digest.update(file.read_bytes())
    component = CACHE / f"http-guest-{digest.hexdigest()[:16]}.wasm"
    with FileLock(component.with_suffix(".lock")):
        if not component.exists():
            partial = component.with_suffix(".partial")
            command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
            command += ["-d", wit, "-d", SOURCE / "world.wit", "-w", "test:http/scripted"]
            command += ["componentize", "-p", SOURCE, "-o", partial, "app"]
            # The SDK lies in this environment, and would add a world of its own.
            subprocess.run(command, check=True, env={"VIRTUAL_ENV": str(SOURCE), "PATH": ""})
            partial.replace(component)
    return component


def write_app(directory, name="app", routes=("/...",), component=""):
    """A manifest that gives the guest these routes; `component` adds lines to its table."""
    directory.mkdir(parents=True, exist_ok=True)
    lines = ["spin_manifest_version = 2", f'application.name = "{name}"']
    lines += [f'[[trigger.http]]\nroute = "{route}"\ncomponent = "main"' for route in routes]
    lines += ["[component.main]", f"source = {json.dumps(str(scripted_guest()))}", component]
    (directory / "spin.toml").write_text("\n".join(lines))
    return directory / "spin.toml"


def write_limits(directory, more="", **limits):
    """The flags for a runtime config with these limits."""
    lines = [more, "[limits]", *(f"{key} = {value}" for key, value in limits.items())]
    (directory / "runtime-config.toml").write_text("\n".join(lines))
    return "--runtime-config-file", directory / "runtime-config.toml"


def script(function, *arguments):
    """The headers that make the guest run `function(call, *arguments)`."""
    source = textwrap.dedent(inspect.getsource(function))
    return {"x-script": quote(f"{source}\nresult = {function.__name__}(call, *{arguments!r})")}


def evaluate(server, function, *arguments, method="GET", path="/", headers=(), **options):
    headers = [*script(function, *arguments).items(), *headers]
    response = server.client.request(method, path, headers=headers, **options)
    assert response.status_code == 200, server.log()[-3000:]
    return ast.literal_eval(response.text)
