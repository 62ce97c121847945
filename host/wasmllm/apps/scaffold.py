"""A new app, from template/: the files that all languages share, and those of its own.

The shared ones and Python's are links to examples/chat-page.
"""

import gzip
import io
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

from wasmllm.config.manifest import DEFAULT_NAME, name_problem
from wasmllm.errors import ConfigError

_TEMPLATE = Path(__file__).parent / "template"
_SUFFIX = ".template"
"""Keeps Python's tools from taking the files for part of this package."""
_IGNORED = {
    "python": "*.wasm\n.env\n.spin/\n__pycache__/\n",
    "typescript": "*.wasm\n.env\n.spin/\nbuild/\nnode_modules/\n",
}
LANGUAGES = tuple(_IGNORED)


def create_app(folder: Path, language: str) -> None:
    """The app is named after `folder`, which may exist. No file is ever overwritten."""
    name = folder.resolve().name
    if problem := name_problem(name):
        raise ConfigError(problem)
    files = {
        folder / file.relative_to(part).with_suffix(""): file.read_bytes()
        for part in (_TEMPLATE / "common", _TEMPLATE / language)
        for file in part.rglob(f"*{_SUFFIX}")
    }
    if language == "typescript":
        files[folder / "wasmllm-sdk.tgz"] = _npm_package(_TEMPLATE / "wasmllm-sdk")
    quoted, manifest = json.dumps(name, ensure_ascii=False), folder / DEFAULT_NAME
    files[manifest] = files[manifest].replace(b'"chat-page"', quoted.encode(), 1)
    try:
        if not (ignored := folder / ".gitignore").exists():
            files[ignored] = _IGNORED[language].encode()
        if taken := sorted(file for file in files if file.exists()):
            raise ConfigError(f"{taken[0]} exists already; choose another name")
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"cannot make {folder}: {error.strerror}; choose another place") from None


def _npm_package(source: Path) -> bytes:
    """As from `npm pack`, and the same bytes each time, since a lock file holds their digest."""
    listed = ["package.json", *json.loads((source / "package.json").read_bytes())["files"]]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for file in (file for name in listed for file in _files_under(source / name)):
            content = file.read_bytes()
            entry = tarfile.TarInfo(f"package/{file.relative_to(source).as_posix()}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), mtime=0)


def _files_under(path: Path) -> Iterator[Path]:
    """Through links too, which `rglob` does not follow."""
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _files_under(child)
    else:
        yield path
