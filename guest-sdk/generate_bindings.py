"""Generates the SDK's bindings as ordinary Python sees them: for editors, mypy and the fake.

In a guest, componentize-py puts working bindings in their place. Installing the package runs this;
after a change to wit/, run `python guest-sdk/generate_bindings.py`.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

SDK = Path(__file__).parent / "wasmllm_sdk"
MODULE = "wasmllm_sdk._bindings"
WORLDS = ("command", "cron")
TYPES = "componentize_py_types"
HEADER = "# mypy: ignore-errors, implicit-reexport\n"


def generate(package: Path = SDK) -> None:
    """Write `_bindings` into `package`, which is the SDK or a build's copy of it."""
    settings = tomllib.loads((SDK / "componentize-py.toml").read_text())
    command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
    command += [f"--wit-path={SDK / settings['wit_directory']}", f"--world-module={MODULE}"]
    command += [f"--world={world}" for world in WORLDS]
    for interface, name in settings["import_interface_names"].items():
        command.append(f"--import-interface-name={interface}={name}")

    destination = package / settings["bindings"]
    for stale in ("imports", "exports"):
        shutil.rmtree(destination / stale, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*command, "bindings", scratch], check=True)
        generated = Path(scratch, *MODULE.split("."))
        # Moved inside the package, so that installing it adds no other top-level module.
        shutil.move(Path(scratch, f"{TYPES}.py"), generated)
        for source in generated.rglob("*.py"):
            text = source.read_text("utf-8").replace(f"from {TYPES} ", f"from {MODULE}.{TYPES} ")
            target = destination / source.relative_to(generated)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(HEADER + text, "utf-8")


if __name__ == "__main__":
    generate()
