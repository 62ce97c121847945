"""From the checkout to an sdist to a wheel, on a machine whose C compiler fails."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_builds_without_a_compiler_and_has_all_else(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    built = shutil.ignore_patterns("*.so", "*.wasm", "__pycache__", "*.egg-info", "_bindings")
    for name in ("host", "guest-sdk", "wit"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CC": "false"}, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(installed)

    def names(directory, pattern):
        return {path.relative_to(directory) for path in directory.rglob(pattern)}

    assert names(installed / "wasmllm/wit", "*.wit") == names(ROOT / "wit", "*.wit")
    assert names(installed / "wasmllm_sdk/wit", "*.wit") == names(ROOT / "wit", "*.wit")
    assert names(installed / "wasmllm_sdk/_bindings", "*.py")
    for pattern in ("*.c", "*.h", "*.py"):
        assert names(installed / "wasmllm", pattern) == names(source / "host/wasmllm", pattern)

    script = "from wasmllm.runners import native; print(native.__file__, native.unavailable())"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=installed, text=True)
    assert said.startswith(str(installed))
    assert "not compiled" in said
    assert "install a C compiler" in said
