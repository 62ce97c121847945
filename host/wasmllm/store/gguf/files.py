"""Which files make up a GGUF model, by their names."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from wasmllm.errors import ModelError

MAX_PARTS = 1000

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_COMPANION = re.compile(r"mmproj|imatrix", re.IGNORECASE)
"""Vision towers and importance matrices are published beside the models that they belong to."""


def first_parts(names: Iterable[str]) -> list[str]:
    """One name for each model among these files."""
    return sorted({part_names(name)[0] for name in names if _is_model(PurePosixPath(name).name)})


def model_name(name: str) -> str:
    """A file's name without its ending and the number of its part."""
    return re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", name)


def choose_parts(names: Iterable[str], tag: str) -> dict[str, list[str]]:
    """The files of each model whose name has this tag, such as Q4_K_M, or is this name."""
    word = re.compile(rf"(^|[-._/]){re.escape(model_name(tag))}($|[-./])", re.IGNORECASE)
    models = {model_name(name): part_names(name) for name in first_parts(names)}
    if model_name(tag) in models:
        return {tag: models[model_name(tag)]}
    return {name: parts for name, parts in models.items() if word.search(name)}


def part_names(name: str) -> list[str]:
    """Of all the files that a model is split into, from the name of any of them."""
    if not (match := _PART.fullmatch(name)) or not 0 < int(match[3]) <= MAX_PARTS:
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf" for n in range(int(match[3]))]


def find_parts(path: Path) -> tuple[Path, ...]:
    """Of a file, whatever it is called, or of the one model in a folder; else nothing."""
    if not path.is_file():
        found = first_parts(file.name for file in path.iterdir())
        if len(found) > 1:
            raise ModelError(
                f"{path} holds several GGUF models ({', '.join(found[:5])}); give one of them as "
                "the `path` of a model in the runtime config"
            )
        if not found:
            return ()
        path /= found[0]
    return tuple(map(path.with_name, part_names(path.name)))


def _is_model(name: str) -> bool:
    """macOS leaves a hidden twin of each file on some disks."""
    return name.lower().endswith(".gguf") and name[0] != "." and not _COMPANION.search(name)
