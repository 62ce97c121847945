"""A Python app after an edit, in a moment: all but its own files is built and compiled once.

That base imports the app in each request, from an archive of its folder that is mounted for it.
`wasmllm_sdk._runtime.drafts` is the guest's side.
"""

import hashlib
import io
import os
import shlex
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
from filelock import FileLock

from wasmllm.building.component import Recipe, componentize, failure, sdk_directory
from wasmllm.building.eviction import evict_unused
from wasmllm.building.requirements import requirements_of
from wasmllm.building.source import Source, read_source
from wasmllm.capabilities import Grants, system
from wasmllm.config.limits import Limits
from wasmllm.config.manifest_tables import Component, Placement
from wasmllm.config.runtime import LOCAL_FILE
from wasmllm.errors import ComponentError
from wasmllm.machine import cache_directory
from wasmllm.sandbox import Exit, Guest, Sandbox
from wasmllm.wasi.filesystem import mount
from wasmllm.wasi.http import HANDLE
from wasmllm.wasi.http.messages import IncomingRequest, RequestHead, ResponseOutparam
from wasmllm.wasi.http.pipe import Pipe

MAX_FILES = 2000
MAX_BYTES = 32 << 20
"""Of an app's folder. A larger one gets the real build."""

_VERSION = 1
_MOUNTED_AT = "/.wasmllm-draft.zip"
_TRIAL = "WASMLLM_DRAFT_TRIAL"
_TRIAL_SECONDS = 60
_USUAL_LIBRARIES = ("asyncio", "_strptime", "logging", "urllib.request", "uuid", "zoneinfo")
"""Any other part of the standard library is compiled by each request that imports it."""
_SDK_MODULES = ("http", "http._asgi", "key_value", "sqlite", "variables")
_NOT_THE_APPS = ("__pycache__", "node_modules")
_SECRETS = (".env", LOCAL_FILE)
"""The archive is a mounted file, so an app that serves all of `/` serves it too."""


def draft(component: Component, directory: Path) -> Component | None:
    """What to serve in the place of a component, as its files under `directory` are now.

    None if its build is anything but `wasmllm build` of a Python HTTP app. Raises `ComponentError`
    where that build would fail. Later edits leave the result as it is.
    """
    path = python_source(component, directory)
    if path is None or (app := read_source(path)).world == "command":
        return None
    try:
        cache = cache_directory("drafts")
        if (archive := _archive(app, cache)) is None:
            return None
        requirements = requirements_of(app)
        preloaded = {*app.libraries, *_USUAL_LIBRARIES}
        preloaded.update(f"wasmllm_sdk.{name}" for name in _SDK_MODULES)
        recipe = Recipe(app.world, sorted(preloaded), requirements)
        base = _base(app, recipe, cache)
    except OSError as error:
        raise ComponentError(f"cannot build {path}: {error}") from None
    if report := _try_importing(base, archive):
        raise failure(report, app, recipe)
    files = [*component.files, Placement(str(archive), _MOUNTED_AT)]
    return msgspec.structs.replace(component, source=str(base), files=files)


def python_source(component: Component, directory: Path) -> Path | None:
    """The file that `wasmllm build` makes the component of, if that is all of its build."""
    if component.build is None or not isinstance(component.source, str):
        return None
    commands, folder = component.build.command, directory / component.build.workdir
    commands = [commands] if isinstance(commands, str) else commands
    try:
        words = shlex.split(" && ".join(commands))
    except ValueError:
        return None
    match words:
        case ["wasmllm", "build", source]:
            output = f"{source.removesuffix('.py')}.wasm"
        case ["wasmllm", "build", source, "-o" | "--output", output]:
            pass
        case ["wasmllm", "build", "-o" | "--output", output, source]:
            pass
        case _:
            return None
    is_served = (folder / output).resolve() == (directory / component.source).resolve()
    return folder / source if is_served and (folder / source).is_file() else None


def _archive(app: Source, cache: Path) -> Path | None:
    """As in a build, the app's top level can read its folder, though not the secrets there."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = app.path.stem.encode()
        for count, file in enumerate(x for x in app_files(app.folder) if x.name not in _SECRETS):
            with suppress(FileNotFoundError, PermissionError, UnicodeError):
                if count >= MAX_FILES or content.tell() + file.stat().st_size > MAX_BYTES:
                    return None
                name = file.relative_to(app.folder).as_posix().encode().decode()
                archive.writestr(zipfile.ZipInfo(name), file.read_bytes())
    path = cache / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:32]}.zip"
    if not path.exists():  # A running draft fails if its file is replaced.
        with tempfile.NamedTemporaryFile(dir=cache, delete=False) as partial:
            partial.write(content.getbuffer())
        Path(partial.name).replace(path)
    path.touch()
    return path


def app_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".")
            and name not in _NOT_THE_APPS
            and not Path(parent, name, "pyvenv.cfg").exists()
        )
        for file in (Path(parent, name) for name in sorted(names) if not name.endswith(".wasm")):
            if file.is_file() and file.resolve().is_relative_to(folder.resolve()):
                yield file


def _base(app: Source, recipe: Recipe, cache: Path) -> Path:
    """Which parts of a library it imports is not in its key: that changes only its speed."""
    installed = None if recipe.requirements else recipe.packages.stat().st_mtime_ns
    key = _VERSION, version("componentize-py"), str(recipe.packages), installed, app.packages
    digest = hashlib.sha256(repr((*key, recipe.world)).encode())
    sdk = sdk_directory()
    for file in sorted([*sdk.rglob("*.py"), *sdk.glob("wit/*.wit")]):
        digest.update(file.read_bytes())
    base = cache / f"{digest.hexdigest()[:32]}.wasm"
    with FileLock(base.with_suffix(".lock")):
        if not base.exists():
            componentize(app, recipe, base, as_base=True)
        base.touch()
    evict_unused(cache)
    return base


def _try_importing(base: Path, archive: Path) -> str | None:
    """What went wrong, if anything. As in a build, no model, store or server can be called."""
    grants = Grants(environment={_TRIAL: ""}, files=mount({_MOUNTED_AT: archive}))
    outparam = ResponseOutparam()
    with Sandbox() as sandbox, closing(sandbox.load(base, system.CAPABILITY.interfaces)) as program:
        program.require_any([HANDLE])
        guest = Guest("build", Limits(), _TRIAL_SECONDS)
        system.prepare(guest, grants)
        request = IncomingRequest(guest, RequestHead("GET", "http", "", "/", []), Pipe(guest))
        try:
            with program.instantiate(guest) as instance:
                instance.call(*HANDLE, request, outparam)
        except ComponentError as error:
            return str(error)
        except Exit:
            return "it exits while it is imported"
    report: str | None = getattr(outparam.answer, "value", None)
    return report
