"""Reading the small files of a model directory."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from wasmllm.errors import ModelError

MAX_TEXT_BYTES = 256 << 20
"""Several times the largest published `tokenizer.json`."""

LFS_POINTER = b"version https://git-lfs"
REFETCH = "fetch the model again with `wasmllm models pull`, or copy the file again"
SHOWN_ERROR_LENGTH = 400


def one_line(error: Exception) -> str:
    """What a library said of a model's files, fit to stand in a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:SHOWN_ERROR_LENGTH]}"


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a BOM."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ModelError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB; is it the right file?")
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; {REFETCH}") from None
    if data.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not valid UTF-8; save it as UTF-8, or {REFETCH}") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); mend it, or {REFETCH}") from None


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object; an empty one if there is no such file."""
    if not is_present(path):
        return {}
    value = read_json(path)
    if not isinstance(value, dict):
        raise ModelError(f"{path} should hold a JSON object; mend it, or {REFETCH}")
    return value


def is_present(path: Path) -> bool:
    """Counts a dangling link, as in a half-copied hub snapshot, so that it is not passed over."""
    return path.is_symlink() or path.exists()


def is_inside(name: str) -> bool:
    """Whether a path that a model's file names stays within the model's directory."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\0" not in name


def lfs_pointer(path: Path) -> ModelError:
    return ModelError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its directory")
