"""From the checkout to an sdist to a wheel, on a machine whose C compiler fails."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.apps import digest_of
from wasmllm.apps.scaffold import LANGUAGES, create_app

ROOT = Path(__file__).parent.parent


@pytest.fixture
def source(tmp_path):
    """As in a fresh clone."""
    source = tmp_path / "source"
    built = shutil.ignore_patterns("*.so", "*.wasm", "__pycache__", "*.egg-info", "_bindings")
    for name in ("host", "guest-sdk", "wit", "examples/chat-page"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


def test_setuptools_warns_of_nothing(source):
    """The editable install is first, so that the others find the bindings that it leaves."""
    for kind in ("editable", "sdist", "wheel"):
        script = f"from setuptools import build_meta; build_meta.build_{kind}('../dist')"
        command = [sys.executable, "-c", script]
        environment = os.environ | {"CC": "false"}
        result = subprocess.run(
            command, cwd=source, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr, result.stderr


def test_a_wheel_builds_without_a_compiler_and_has_all_else(source, tmp_path):
    installed = tmp_path / "installed"
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CC": "false"}, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(installed)

    def names(directory, pattern):
        return {path.relative_to(directory) for path in directory.rglob(pattern)}

    assert names(installed / "wasmllm/wit", "*.wit") == names(ROOT / "wit", "*.wit")
    for_guests = {path for path in names(ROOT / "wit", "*.wit") if path.parts[0] != "formats"}
    assert names(installed / "wasmllm_sdk/wit", "*.wit") == for_guests
    assert names(installed / "wasmllm_sdk/_bindings", "*.py")
    for pattern in ("*.c", "*.h", "*.py"):
        assert names(installed / "wasmllm", pattern) == names(source / "host/wasmllm", pattern)

    script = "from wasmllm.runners import native; print(native.__file__, native.unavailable())"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=installed, text=True)
    assert said.startswith(str(installed))
    assert "not compiled" in said
    assert "install a C compiler" in said

    for language in LANGUAGES:
        ours, wheels = (tmp_path / origin / language for origin in ("checkout", "wheel"))
        create_app(ours, language)
        command = [sys.executable, "-m", "wasmllm", "new", wheels, "--language", language]
        subprocess.run(command, cwd=installed, check=True)
        assert digest_of(wheels) == digest_of(ours)
