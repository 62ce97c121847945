"""A new app: a copy of examples/chat-page, to whose files those under template/ are links."""

import json
from pathlib import Path

from wasmllm.config.manifest import DEFAULT_NAME, name_problem
from wasmllm.errors import ConfigError

_TEMPLATE = Path(__file__).parent / "template"
_SUFFIX = ".template"
"""Keeps Python's tools from taking the files for part of this package."""
_IGNORED = "*.wasm\n.env\n.spin/\n__pycache__/\n"


def create_app(folder: Path) -> None:
    """The app is named after `folder`, which may exist. No file is ever overwritten."""
    name = folder.resolve().name
    if problem := name_problem(name):
        raise ConfigError(problem)
    files = {
        folder / file.relative_to(_TEMPLATE).with_suffix(""): file.read_text("utf-8")
        for file in _TEMPLATE.rglob(f"*{_SUFFIX}")
    }
    quoted, manifest = json.dumps(name, ensure_ascii=False), folder / DEFAULT_NAME
    files[manifest] = files[manifest].replace('"chat-page"', quoted, 1)
    try:
        if not (ignored := folder / ".gitignore").exists():
            files[ignored] = _IGNORED
        if taken := sorted(file for file in files if file.exists()):
            raise ConfigError(f"{taken[0]} exists already; choose another name")
        for file, text in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot make {folder}: {error.strerror}; choose another place") from None
