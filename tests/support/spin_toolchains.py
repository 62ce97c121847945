"""Apps built by Spin's own SDKs, whose pinned toolchains are installed into the cache."""

import os
import shutil
import subprocess
import sys
import venv
from contextlib import contextmanager

from filelock import FileLock

from tests.support.apps import digest_of, wasmllm
from tests.support.guests import CACHE, ROOT

SPIN_5_APP = ROOT / "tests/support/spin_5_guest"
_PRODUCTS = (".*", "*.wasm", "__pycache__", "build", "node_modules", "package-lock.json")


@contextmanager
def _once(folder):
    """Gives True, with the folder gone, unless an earlier block for it has finished."""
    with FileLock(f"{folder}.lock"):
        if is_needed := not (folder / ".finished").exists():
            shutil.rmtree(folder, ignore_errors=True)
        yield is_needed
        (folder / ".finished").touch()


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def spin_example(name, target):
    """Copy an example to `target`, built by its manifest's own commands; gives the manifest."""
    shutil.copytree(ROOT / "examples" / name, target, ignore=shutil.ignore_patterns(*_PRODUCTS))
    folder = CACHE / f"{name}-{digest_of(target)}"
    with _once(folder) as is_needed:
        if is_needed:
            shutil.copytree(target, folder)
            environment = dict(os.environ)
            if (requirements := folder / "requirements.txt").exists():
                venv.create(tools := folder.with_name(f"{folder.name}-tools"), clear=True)
                _pip("--python", tools / "bin/python", "install", "-r", requirements)
                path = f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}"
                environment |= {"PATH": path, "VIRTUAL_ENV": str(tools)}
            result = wasmllm("build", "-f", folder, env=environment)
            assert result.returncode == 0, result.stderr
    shutil.copy(folder / "app.wasm", target)
    return target / "spin.toml"


def spin_5_component():
    """spin-sdk 5 asks for the componentize-py that we use ourselves."""
    folder = CACHE / f"spin-sdk-5.0.0-{digest_of(SPIN_5_APP)}"
    with _once(folder) as is_needed:
        if is_needed:
            _pip("install", "--no-deps", "--target", folder, "spin-sdk==5.0.0")
            shutil.copy(SPIN_5_APP / "app.py", folder)
            command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
            command += ["-w", "spin:up/http-trigger@4.1.0", "componentize", "app", "-o", "app.wasm"]
            subprocess.run(command, check=True, cwd=folder, env={"VIRTUAL_ENV": str(folder)})
    return folder / "app.wasm"
