"""The packages of a `requirements.txt`, installed once for each content."""

import hashlib
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from wasmllm.errors import ComponentError
from wasmllm.machine import cache_directory

logger = logging.getLogger(__name__)

GUEST_PYTHON = "3.14"
_VERSION = 1
_OURSELVES = re.compile(r"^\W*wasmllm(?![\w.-])", re.IGNORECASE | re.MULTILINE)
_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)


def install_requirements(folder: Path) -> Path | None:
    """Where the packages of the app in `folder` are, or None if it has no such file."""
    file = folder / "requirements.txt"
    if not file.is_file():
        return None
    try:
        if _OURSELVES.search(_text(file)):
            raise ComponentError(f"{file} names wasmllm, whose SDK every guest has; take it out")
        digest = hashlib.sha256(f"{_VERSION} {GUEST_PYTHON}".encode())
        for part in _inputs(file, set()):
            digest.update(part)
        packages = cache_directory("requirements") / digest.hexdigest()[:32]
        with FileLock(packages.with_suffix(".lock")):
            if not packages.is_dir():
                _install(file, packages)
    except OSError as error:
        raise ComponentError(f"cannot install {file}: {error}") from None
    return packages


def _text(file: Path) -> str:
    content = file.read_bytes()
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell's `>` writes it.
    return _COMMENT.sub("", content.decode("utf-16" if is_wide else "utf-8-sig", "replace"))


def _inputs(file: Path, seen: set[Path]) -> Iterator[bytes]:
    """Its text, and that of the files that it names: other lists, wheels and projects."""
    seen.add(file.resolve())
    yield (text := _text(file)).encode()
    for line in text.splitlines():
        is_list, rest = re.findall(r"\s*(-[rc]|--requirement|--constraint)?[\s=]*(.*)", line)[0]
        name = re.sub(r"^(-f|--find-links)[\s=]*", "", rest).strip().strip("\"'")
        is_path = is_list or name != rest.strip() or re.search(r"^\.|/|\.whl$", name)
        if not is_path or len(name) > 255 or not (named := file.parent / name).exists():
            continue
        if not is_list:
            kept = (x for x in sorted(named.rglob("*")) if x.suffix in (".py", ".toml", ".whl"))
            yield from (x.read_bytes() for x in (kept if named.is_dir() else [named]))
        elif named.resolve() not in seen:
            yield from _inputs(named, seen)


def _install(file: Path, packages: Path) -> None:
    """Wheels for this machine are taken too, since many have Python to fall back on."""
    logger.info("Installing %s", file)
    with tempfile.TemporaryDirectory(prefix=".installing-", dir=packages.parent) as scratch:
        (target := Path(scratch, "packages")).mkdir()
        command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input"]
        command += ["--disable-pip-version-check", "--no-compile", "--no-user"]
        command += [f"--python-version={GUEST_PYTHON}", "--only-binary=:all:"]
        command += [f"--target={target}", f"--requirement={file.name}"]
        result = subprocess.run(
            command, cwd=file.parent, capture_output=True, text=True, errors="replace"
        )
        if result.returncode != 0:
            said = result.stderr[max(0, result.stderr.find("ERROR:")) :].strip()
            raise ComponentError(
                f"cannot install {file}; each package needs a wheel for Python {GUEST_PYTHON} "
                f"(`pip wheel NAME` makes one, which the file can name). pip said:\n{said}"
            )
        shutil.rmtree(target / "bin", ignore_errors=True)
        target.rename(packages)
