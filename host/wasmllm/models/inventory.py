"""What an operator does with models by name: describe, place and remove them."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from wasmllm.config.compute import RemoteCompute, RemoteServer
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.errors import ConfigError, InferenceError, ModelError
from wasmllm.runners import native
from wasmllm.runners.choice import TorchChoice, a_worker_would_see_gpu, choose
from wasmllm.runners.native.packed import prune_cache
from wasmllm.store.adapter import adapter_version, read_adapter, unapplied_adapter
from wasmllm.store.catalog import Catalog, ModelSource
from wasmllm.store.directory import Kind, read_directory
from wasmllm.store.weights import ADAPTER_WEIGHTS

MAX_NAME_BYTES = 200


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    source: str
    state: Literal["ready", "not-downloaded", "remote", "broken"]
    kind: Kind | None = None
    architecture: str | None = None
    weight_bytes: int | None = None
    runs_as: str | None = None
    """The runner, precision and device that the settings resolve to."""
    why_not_native: str | None = None
    problem: str | None = None
    notice: str | None = None
    base: str | None = None
    """Of an adapter, whose `weight_bytes` are its own."""


def locate(config: RuntimeConfig, name: str) -> ModelSource:
    """As the catalog does, with a hint that a guest must not get: the nearest other name."""
    if server := _server(config, name):
        raise ConfigError(f"{name!r} runs on {server.address}; manage it there")
    catalog = Catalog(config)
    try:
        return catalog.locate(name)
    except InferenceError as error:
        nearest = catalog.nearest(name)
        hint = f" (did you mean {nearest!r}?)" if nearest not in (None, name) else ""
        raise ModelError(f"{error}{hint}") from None


def describe(config: RuntimeConfig, name: str) -> Entry:
    """From the config and the files' headers; nothing is loaded or downloaded."""
    return describe_each(config, [name])[0]


def describe_each(config: RuntimeConfig, names: Iterable[str]) -> list[Entry]:
    """A base is read once, however many adapters it has."""
    whole = functools.cache(functools.partial(_describe_whole, config))
    reader = functools.cache(functools.partial(_adapter_reader, config))

    def adapted(name: str, base: Entry, path: Path) -> Entry:
        entry = replace(base, name=name, base=base.name, notice=None)
        try:
            if base.state != "ready":
                adapter_version(path)
                return entry
            reader(base)(path)
            size = (path / ADAPTER_WEIGHTS).stat().st_size
            return replace(entry, source=f"{path} on {base.name}", weight_bytes=size)
        except ModelError as error:
            return Entry(name, str(path), "broken", problem=str(error), base=base.name)

    return [
        adapted(name, whole(table.base), config.resolve(table.adapter))
        if (table := config.model(name)).base is not None and table.adapter is not None
        else whole(name)
        for name in names
    ]


def refuse_adapter(config: RuntimeConfig, name: str, remedy: str) -> None:
    if (base := config.model(name).base) is not None:
        raise ConfigError(f"{name!r} is an adapter on {base!r} in the runtime config; {remedy}")


def _adapter_reader(config: RuntimeConfig, base: Entry) -> Callable[[Path], object]:
    """It refuses what the base's worker would."""
    directory = read_directory(locate(config, base.name).directory)
    choice = choose(directory, config.model(base.name).precision, a_worker_would_see_gpu)
    if isinstance(choice, TorchChoice):
        return functools.partial(read_adapter, base=directory)
    check = native.adapter_check(directory)
    return lambda path: check(read_adapter(path, directory))


def _describe_whole(config: RuntimeConfig, name: str) -> Entry:
    if server := _server(config, name):
        return Entry(name, server.address, "remote")
    where = str(config.models_dir / name)
    try:
        source = locate(config, name)
        where = str(source)
        if source.awaits_download:
            return Entry(name, where, "not-downloaded")
        directory = read_directory(source.directory)
        choice = choose(directory, config.model(name).precision, a_worker_would_see_gpu)
        size = sum(file.stat().st_size for file in directory.weight_files)
        facts = directory.kind, directory.model_type, size, str(choice)
        reason = choice.why_not_native if isinstance(choice, TorchChoice) else None
        return Entry(name, where, "ready", *facts, reason, notice=unapplied_adapter(directory))
    except ModelError as error:
        return Entry(name, where, "broken", problem=str(error))


def confirm(config: RuntimeConfig, entries: Iterable[Entry]) -> list[Entry]:
    """Those that are ready stay so only if they pass a rehearsal, which may take seconds."""

    from wasmllm.models.loading import Model, fit_draft, rehearse  # `up` does without them.

    def rehearsed(name: str) -> Model:
        directory = read_directory(locate(config, name).directory)
        precision = config.model(name).precision
        return rehearse(directory, choose(directory, precision, a_worker_would_see_gpu))

    @functools.cache
    def problem(name: str) -> str | None:
        try:
            model, draft = rehearsed(name), config.model(name).draft
            if draft is not None and not locate(config, draft).awaits_download:
                fit_draft(model, rehearsed(draft))
        except ModelError as error:
            return str(error)
        return None

    return [
        replace(entry, state="broken", runs_as=None, why_not_native=None, problem=fault)
        if entry.state == "ready" and (fault := problem(entry.base or entry.name))
        else entry
        for entry in entries
    ]


def destination(config: RuntimeConfig, repository: str, name: str | None) -> tuple[str, str, Path]:
    """What a pull fetches, the name that it will answer to, and where it goes."""
    if name is None:
        for known, settings in config.tables.models.items():
            if settings.hub is not None and repository in (known, settings.hub):
                return settings.hub, known, ModelSource(hub=settings.hub).directory
        name = re.split("[@:]", repository)[0].rpartition("/")[2]
    if not _is_name(name):
        raise ConfigError(
            f"{name!r} cannot name a model; choose a `--name` without slashes or a leading dot"
        )
    refuse_adapter(config, name, "choose another `--name`")
    settings = config.model(name)
    if settings.hub == repository:
        return repository, name, ModelSource(hub=repository).directory
    target = Catalog(config).in_models_dir(name) or config.models_dir / name
    if settings.hub or (settings.path and locate(config, name).path != target.resolve()):
        raise ConfigError(
            f"the runtime config already maps {name!r} to {settings.hub or settings.path}; choose "
            "another `--name`, or change that entry"
        )
    return repository, name, target


def remove(config: RuntimeConfig, name: str) -> Path:
    """Delete a model's download or its folder in the models directory, and its packed weights."""
    from wasmllm.store import hub

    refuse_adapter(config, name, "remove that entry, and its folder yourself if you wish")
    settings, found = config.model(name), Catalog(config).in_models_dir(name)
    if settings.hub is not None:
        target = ModelSource(hub=settings.hub).directory
    elif found or settings.path is not None:
        target = found or config.resolve(str(settings.path))
        _check_not_owned(config, name, target)
    else:
        # What stands under this name is no model, but a pull of one may have been begun.
        target = config.models_dir / name
        if not (_is_name(name) and hub.abandon(target)):
            locate(config, name)
        return target
    if not hub.abandon(target) | hub.remove(target):
        raise ModelError(f"{name!r} has not been downloaded, so there is nothing to remove")
    prune_cache()
    return target


def _check_not_owned(config: RuntimeConfig, name: str, target: Path) -> None:
    """A `path` in the config is the user's own, under whichever name it is asked for."""
    place = target.parent.resolve() / target.name
    for known, settings in config.tables.models.items():
        if settings.path is not None:
            path = config.resolve(settings.path).resolve()
            if known == name or path.is_relative_to(place):
                raise ConfigError(
                    f"{path} is the `path` of {known!r} in the runtime config, and wasmllm never "
                    "deletes one; remove that entry, and the files yourself if you wish"
                )
    if not place.is_relative_to(config.models_dir.resolve()):
        raise ConfigError(f"{place} is outside the models directory; delete it yourself")


def _server(config: RuntimeConfig, name: str) -> RemoteServer | None:
    compute = config.tables.llm_compute
    return config.model(name).remote or (compute if isinstance(compute, RemoteCompute) else None)


def _is_name(name: str) -> bool:
    return (
        name.isprintable()
        and 0 < len(name.encode()) <= MAX_NAME_BYTES
        and not name.startswith(".")
        and not {"/", "\\"} & set(name)
    )
