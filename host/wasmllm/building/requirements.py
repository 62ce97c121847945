"""The packages of a `requirements.txt`, installed once for each content."""

import hashlib
import importlib.util
import logging
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from wasmllm.building import native
from wasmllm.building.eviction import evict_unused
from wasmllm.building.source import Source, top_level
from wasmllm.errors import ComponentError
from wasmllm.machine import cache_directory

logger = logging.getLogger(__name__)

GUEST_PYTHON = "3.14"
_VERSION = 2
_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)
_LIST = re.compile(r"""(?:-[rc]|--requirement|--constraint)[\s=]*["']?([^"']+)""")
_LINKS = re.compile(r"""(?:-f|--find-links)[\s=]*["']?([^"']+)""")
_PATH = re.compile(r"(?:.*?file:(?://)?)?([^[;]+?)\s*(?:[\[;\\]|\s--|$)")
_OF_AN_ENVIRONMENT = re.compile(
    r"(.*egg=|\W*)(wasmllm|componentize[-_.]py)(?![\w.-])|-e|--editable", re.IGNORECASE
)
_NOT_A_PROJECTS = re.compile(r"^build/|(^|/)(\.|__pycache__/|[^/]*\.egg-info/)|\.wasm$")


def requirements_of(app: Source) -> Path | None:
    """Where the app's packages are, or None if it has those of this environment.

    Such a file is often there for a developer's tools, and was before builds read it. So an app
    that this environment serves and the file does not still builds.
    """
    file = app.folder / "requirements.txt"
    if not app.packages or not file.is_file():
        return None
    try:
        packages = install_requirements(file)
    except ComponentError:
        if _pip(file, "--dry-run", "--no-index").returncode != 0 or not _environment_serves(app):
            raise
        cause = "pip cannot fetch all that it names"
    else:
        if packages is None:
            cause = "it names wasmllm, componentize-py or an editable project"
        elif not (cause := _shortfall(app, packages)) or not _environment_serves(app):
            return packages
    logger.warning("Building with this environment's packages, and not from %s: %s", file, cause)
    return None


def install_requirements(file: Path) -> Path | None:
    """None if it describes an environment to work in, which no guest could be."""
    try:
        lines = list(_lines(file, set()))
        if any(_OF_AN_ENVIRONMENT.match(line) for _, line in lines):
            return None
        # pip reads markers as the Python that runs it.
        digest = hashlib.sha256(f"{_VERSION} {GUEST_PYTHON} {sys.version_info[:2]}".encode())
        for folder, line in lines:
            digest.update(f"{line}\n".encode())
            for named in _named_files(line, folder, file.parent):
                digest.update(f"{named.name}\0".encode(errors="replace") + named.read_bytes())
        packages = cache_directory("requirements") / digest.hexdigest()[:32]
        with FileLock(packages.with_suffix(".lock")):
            if not packages.is_dir():
                _install(file, packages)
            packages.touch()
        evict_unused(packages.parent)
    except OSError as error:
        raise ComponentError(f"cannot install {file}: {error}") from None
    return packages


def _shortfall(app: Source, packages: Path) -> str:
    for name in sorted(set(map(top_level, app.required))):
        if not PathFinder.find_spec(name, [str(packages)]):
            return f"the app imports {name}, which it lacks"
    return "it names a package with native code" if native.among_requirements(packages) else ""


def _environment_serves(app: Source) -> bool:
    has_all = all(
        x in sys.modules or importlib.util.find_spec(x) for x in map(top_level, app.required)
    )
    return has_all and not native.among_imports(Path(sysconfig.get_path("purelib")), app.required)


def _lines(file: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Its own and those of the lists that it names, each with its list's folder."""
    seen.add(file.resolve())
    content = file.read_bytes()
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell's `>` writes it.
    text = _COMMENT.sub("", content.decode("utf-16" if is_wide else "utf-8-sig", "replace"))
    for line in filter(None, map(str.strip, text.splitlines())):
        yield file.parent, line
        named = _LIST.match(line)
        if named and (more := file.parent / named[1]).is_file() and more.resolve() not in seen:
            yield from _lines(more, seen)


def _named_files(line: str, folder: Path, working: Path) -> list[Path]:
    """Of the wheel, project or folder of wheels in a line. pip finds only the last by its list."""
    if links := _LINKS.match(line):
        return sorted((folder / links[1]).glob("*.whl"))
    if not (path := _PATH.match(line)) or not re.search(r"^\.|/|\.whl$", path[1]):
        return []
    if not (named := working / unquote(path[1])).is_dir():
        return [named] if named.is_file() else []
    inside = (x for x in sorted(named.rglob("*")) if x.is_file())
    return [x for x in inside if not _NOT_A_PROJECTS.search(x.relative_to(named).as_posix())]


def _install(file: Path, packages: Path) -> None:
    """Wheels for this machine are taken too, since many have Python to fall back on."""
    logger.info("Installing %s", file)
    with tempfile.TemporaryDirectory(prefix=".installing-", dir=packages.parent) as scratch:
        (target := Path(scratch, "packages")).mkdir()
        wheels = f"--python-version={GUEST_PYTHON}", "--only-binary=:all:"
        result = _pip(file, *wheels, "--no-compile", "--no-user", f"--target={target}")
        if result.returncode != 0:
            said = result.stderr[max(0, result.stderr.find("ERROR:")) :].strip()
            raise ComponentError(
                f"cannot install {file}; each package needs a wheel for Python {GUEST_PYTHON} "
                f"(`pip wheel NAME` makes one, which the file can name). pip said:\n{said}"
            )
        shutil.rmtree(target / "bin", ignore_errors=True)
        for origin in target.glob("*.dist-info/direct_url.json"):
            origin.unlink()  # A component would carry this machine's path, or a private URL.
        target.rename(packages)


def _pip(file: Path, *options: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input"]
    command += ["--disable-pip-version-check", *options, f"--requirement={file.name}"]
    return subprocess.run(
        command, cwd=file.parent, capture_output=True, text=True, errors="replace"
    )
