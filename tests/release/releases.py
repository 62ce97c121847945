"""The releases that today's code must stay true to, installed from the git history."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.guests import CACHE, ROOT
from tests.support.server import start

RELEASES = {"0.1.0": "bc9e08f7010b9ded60199687f153628f85ec500d"}
"""Each version with its commit, oldest first. A new release needs only its entry here."""


@dataclass(frozen=True)
class Installation:
    """One version of both packages. The packages that they depend on are always today's."""

    folder: Path | None = None
    """None for the code under test."""

    @property
    def environment(self):
        first = {"PYTHONPATH": str(self.folder)} if self.folder else {}
        return os.environ | first | {"PYTHONSAFEPATH": "1"}

    def python(self, *arguments, **options):
        return _output(sys.executable, *arguments, env=self.environment, **options)

    def packages(self):
        """The folders from which `wasmllm` and `wasmllm_sdk` are imported."""
        script = "import wasmllm as a, wasmllm_sdk as b; print(*a.__path__, *b.__path__, sep='\\n')"
        return [Path(line) for line in self.python("-c", script).splitlines()]

    def start(self, *arguments):
        return start(*arguments, env=self.environment)

    def build(self, source):
        """The component that this release makes of a Python file, kept between runs."""
        sources = b"".join(file.read_bytes() for file in sorted(source.parent.glob("*.py")))
        digest = hashlib.sha256(sources).hexdigest()[:16]
        component = Path(f"{self.folder}-{source.stem}-{digest}.wasm")
        with FileLock(f"{component}.lock"):
            if not component.exists():
                self.python("-m", "wasmllm", "build", source, "--output", component)
        return component

    def edited(self, folder, edits):
        """A copy in `folder`, with each (file, old text, new text) applied."""
        shutil.copytree(self.folder, folder)
        for file, old, new in edits:
            text = (folder / file).read_text("utf-8")
            assert old in text, f"{file} has no {old!r}"
            (folder / file).write_text(text.replace(old, new), "utf-8")
        return Installation(folder)


TODAY = Installation()


def installed(name):
    """Skips the test in a copy that lacks the release's commit."""
    commit = RELEASES[name]
    if reason := why_missing(commit, ROOT):
        pytest.skip(f"release {name} cannot be installed: {reason}")
    tools = f"{sys.implementation.cache_tag}-{version('componentize-py')}"
    release = Installation(CACHE / f"release-{commit[:12]}-{tools}")
    with FileLock(f"{release.folder}.lock"):
        if not release.folder.exists():
            _install(commit, release.folder)
    origins = {package.parent for package in release.packages()}
    assert origins == {release.folder}, "another installation hides the release"
    return release


def why_missing(commit, repository):
    if not shutil.which("git"):
        return "git is not installed"
    if not (repository / ".git").exists():
        return "this copy has no git history; clone the repository"
    found = subprocess.run(["git", "-C", repository, "cat-file", "-e", commit], capture_output=True)
    if found.returncode != 0:
        return f"git does not find {commit[:7]} in this copy's history; run `git fetch --unshallow`"
    return None


def _install(commit, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive, target = Path(scratch, "source.tar"), Path(scratch, "target")
        _output("git", "-C", ROOT, "archive", "--prefix=source/", "--output", archive, commit)
        _output("tar", "-xf", archive, "-C", scratch)
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
        _output(*pip, "--no-build-isolation", "--target", target, Path(scratch, "source"))
        target.rename(folder)


def _output(*command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
