"""From the names that guests ask for to the places where models are."""

import contextlib
import difflib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.machine import cache_directory
from wasmllm.store.directory import find_files
from wasmllm.store.gguf.files import first_parts, model_name

RECEIPT = ".wasmllm-pull.json"
"""In a pulled directory: which repository it came from, and which of its files did."""

_MODEL_SUFFIXES = (".safetensors", ".gguf", ".bin")
_SHOWN_NAME_LENGTH = 100


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A directory, a GGUF file, or a Hugging Face repository to download on first use."""

    path: Path | None = None
    hub: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.hub is None else self.hub

    @property
    def directory(self) -> Path:
        """Where the files are, or will be once they are downloaded."""
        if self.hub is None:
            assert self.path is not None
            return self.path
        if not self.hub:
            raise ModelError("`hub` is empty in the runtime config; write it as owner/name")
        folder = "model--" + quote(self.hub, safe="@").replace("%2F", "--")
        try:
            return cache_directory("hub-1") / folder
        except OSError as error:
            raise ModelError(
                f"cannot keep {self.hub} in {error.filename}: {error.strerror}; set "
                "WASMLLM_CACHE_DIR to a folder that can be written"
            ) from None

    @property
    def awaits_download(self) -> bool:
        return self.hub is not None and not (self.directory / RECEIPT).exists()

    def weight_bytes(self) -> int:
        """The size of the checkpoint, or 0 while it is unknown."""
        with contextlib.suppress(OSError, ModelError):
            *_, weight_files = find_files(self.directory)
            return sum(file.stat().st_size for file in weight_files)
        return 0


class Catalog:
    """The config's entries and the models directory, as it is at each call.

    A name is only ever compared with the names that were found, and never joined to a path.
    """

    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config

    def names(self) -> list[str]:
        return sorted({*self._config.tables.models, *map(_name, self._models())})

    def locate(self, name: str) -> ModelSource:
        """An adapter's name leads to its base."""
        name = self._config.model(name).base or name
        settings = self._config.model(name)
        if settings.hub is not None:
            return ModelSource(hub=settings.hub)
        if settings.path is not None:
            return ModelSource(path=_resolved(self._config.resolve(settings.path)))
        if directory := self.in_models_dir(name):
            return ModelSource(path=_resolved(directory))
        raise InferenceError(
            ErrorKind.UNKNOWN_MODEL,
            f"there is no model named {name[:_SHOWN_NAME_LENGTH]!r}; fetch one with `wasmllm "
            "models pull REPOSITORY --name NAME`, or give it a `path` or `hub` under `[models]` "
            "in the runtime config",
        )

    def in_models_dir(self, name: str) -> Path | None:
        return next((path for path in self._models() if _name(path) == name), None)

    def nearest(self, name: str) -> str | None:
        """For the operator alone: a guest must not learn of models that it was not granted."""
        return next(iter(difflib.get_close_matches(name, self.names(), n=1)), None)

    def _models(self) -> Iterator[Path]:
        """`<name>/`, then `<any folder>/<name>/`, then `<name>.gguf`."""
        folders = []
        for path in _subdirectories(self._config.models_dir):
            if _holds_model_files(path):
                yield path
            else:
                folders.append(path)
        for folder in folders:
            yield from filter(_holds_model_files, _subdirectories(folder))
        files = map(
            self._config.models_dir.joinpath, first_parts(_listing(self._config.models_dir))
        )
        yield from filter(Path.is_file, files)


def _name(path: Path) -> str:
    name = model_name(path.name)
    return name if name == path.name or path.is_file() else path.name


def _resolved(path: Path) -> Path:
    """A link to a file keeps its name, by which the other parts of a split model are found."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _subdirectories(path: Path) -> list[Path]:
    """Hidden ones are left out: unfinished downloads are among them."""
    return [path / name for name in _listing(path) if name[0] != "." and (path / name).is_dir()]


def _holds_model_files(path: Path) -> bool:
    """Generous, so that a broken model is reported as broken and not as unknown."""
    return any(
        name in ("config.json", "tokenizer.json", "modules.json", RECEIPT)
        or name.endswith(_MODEL_SUFFIXES)
        for name in _listing(path)
    )


def _listing(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))  # noqa: PTH208 - on every call, and several times faster
    except OSError:
        return []
