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

WIT = ROOT / "wit"


@functools.cache
def scripted_guest():
    """Built on the raw bindings, so that it can break the rules that the SDK keeps."""
    return _built("http_guest", [WIT / "llm.wit", *WIT.glob("deps/wasi-*/*")])


@functools.cache
def async_guest():
    """Likewise, on WASI 0.3 and Spin's async interfaces; see async_guest/app.py."""
    names = ["spin-key-value", "spin-variables"]
    names += [f"wasi-0.3-{name}" for name in ("clocks", "cli", "filesystem", "http", "random")]
    packages = [WIT / "formats" / name for name in names]
    files = [*WIT.glob("deps/*/*"), *(file for each in packages for file in each.iterdir())]
    return _built("async_guest", files, packages)


def _built(name, wit_files, packages=()):
    source = Path(__file__).parent / name
    digest = hashlib.sha256(version("componentize-py").encode())
    for file in sorted([source / "app.py", source / "world.wit", *wit_files]):
        digest.update(file.read_bytes())
    component = CACHE / f"{name.replace('_', '-')}-{digest.hexdigest()[:16]}.wasm"
    with FileLock(component.with_suffix(".lock")):
        if not component.exists():
            partial = component.with_suffix(".partial")
            command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
            command += [f"-d{path}" for path in (WIT, *packages, source / "world.wit")]
            command += ["-w", "test:http/scripted"]
            command += ["componentize", "-p", source, "-o", partial, "app"]
            # The SDK lies in this environment, and would add a world of its own.
            subprocess.run(command, check=True, env={"VIRTUAL_ENV": str(source), "PATH": ""})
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
