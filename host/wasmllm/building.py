"""Turning a Python file into a component, with componentize-py and the SDK."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from wasmllm.errors import ComponentError

SDK = "wasmllm_sdk"


def sdk_directory() -> Path:
    """Found without importing it: it is guests' code."""
    specification = importlib.util.find_spec(SDK)
    if specification is None or specification.origin is None:
        raise ComponentError(f"the package {SDK} is missing; install wasmllm again")
    return Path(specification.origin).parent


def build_guest(source: Path, output: Path, world: str | None = None) -> None:
    """Build `source` for one of the SDK's worlds: by default, the one its entry point asks for.

    The app can import what lies beside it, and this environment's pure-Python packages. A failed
    build leaves `output` as it was.
    """
    _check_source(source)
    world = world or _world_of(source)
    if output.is_dir() or output.resolve() == source.resolve():
        raise ComponentError(f"cannot write the component over {output}; name a .wasm file")
    search = [source.absolute().parent, sdk_directory().parent, Path(sysconfig.get_path("purelib"))]
    command = [sys.executable, "-P", "-c", "import componentize_py; componentize_py.script()"]
    # A world for the SDK alone: --world would apply to every copy of it under the search path.
    command += ["--quiet", "componentize", f"--module-worlds={SDK}={world}"]
    command += [f"--python-path={path}" for path in dict.fromkeys(search)]
    # Without this, componentize-py adds the packages of whichever python3 is on the PATH.
    environment = {"VIRTUAL_ENV": sys.prefix} if sys.prefix != sys.base_prefix else {}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".build-", dir=output.parent) as scratch:
            built = Path(scratch, output.name)
            result = subprocess.run(
                [*command, f"--output={built}", "--", source.stem],
                env={**environment, **os.environ, "RUST_BACKTRACE": "0"},
                capture_output=True,
                text=True,
                errors="replace",
            )
            if result.returncode != 0:
                raise ComponentError(f"cannot build {source}: {_explain(result.stderr, source)}")
            built.replace(output)
    except OSError as error:
        raise ComponentError(f"cannot write {output}: {error.strerror}; choose another") from None


def _check_source(source: Path) -> None:
    if not source.is_file():
        raise ComponentError(f"there is no file {source}; check the path")
    if source.suffix != ".py":
        raise ComponentError(f"{source} is not a Python file; name the app's .py file")
    if "." in source.stem or source.stem in {*sys.stdlib_module_names, SDK}:
        raise ComponentError(
            f"Python cannot import {source.name} under that name; rename it, to app.py for example"
        )


def _world_of(source: Path) -> str:
    """An app that imports the SDK's `http` answers requests. It is read, never run."""
    try:
        tree = ast.parse(source.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return "command"  # The build says what is wrong, with its place.
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    return "http" if any(name.startswith(f"{SDK}.http") for name in imported) else "command"


def _explain(report: str, source: Path) -> str:
    """The cause, out of componentize-py's own traceback and the guest's."""
    if re.search("has no attribute '(Run|IncomingHandler)'", report):
        return (
            "it has no entry point; put `@wasmllm_sdk.command` above its main function, or, in "
            "an app that imports `wasmllm_sdk.http`, `@http.handler` above the one that answers"
        )
    if re.search(f"cannot import name .* from '{SDK}._bindings", report):
        return (
            "only an HTTP app has `http`, `key_value`, `sqlite` and `variables`; give it a "
            "function with `@http.handler` above it, or do without them"
        )
    if "called trapping stub" in report:
        return (
            "it calls the host while it is imported, which happens at build time; "
            "move that call into the function that runs"
        )
    cause = report.partition("AssertionError: ")[2].partition("\nCaused by:")[0] or report
    # The app's folder is the first of the guest's mounts.
    return "\n" + re.sub(r'(?<=File ")/0/', lambda _: f"{source.parent}/", cause).strip()
