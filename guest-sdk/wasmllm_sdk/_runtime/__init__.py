"""What makes WebAssembly's Python behave like any other. `wasmllm build` starts it before the app.

A build imports the app and saves the interpreter's memory. Whatever is imported or kept by then
costs a request nothing.
"""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType

from wasmllm_sdk._runtime import adapting, drafts, stdio
from wasmllm_sdk._runtime.files import APP, Files

_STANDARD_LIBRARY = "/python"
_LEFT_OUT = frozenset(
    {"curses", "ensurepip", "idlelib", "pydoc_data", "site-packages", "test", "tkinter"}
    | {"turtle.py", "turtledemo", "venv"}
)
"""They need a screen or a process, or serve Python's own development."""
_ROOMY_GAP_OBJECTS = 1024
_MAX_FILLING_OBJECTS = 500_000


@dataclass(frozen=True)
class Plan:
    """What the host learned from the app's source. Paths are those of the build's own mounts."""

    module: str | None
    """None for the base of drafts, which gets its app later."""
    has_http: bool
    own_modules: list[str]
    preloaded: list[str]
    """The libraries that the app imports anywhere."""
    time_zones: str
    requirements: str | None


def start(plan: Plan) -> ModuleType | drafts.Base:
    """Returns what has the world's exports."""
    stdio.install()
    files = Files()
    files.install()
    adapting.install(plan.has_http, plan.time_zones)
    app = importlib.import_module(plan.module) if plan.module else drafts.Base(files)
    for name in ("traceback", *plan.preloaded):
        with suppress(Exception):  # The app may never come to it, or may expect it to fail.
            importlib.import_module(name)

    files.embed(_STANDARD_LIBRARY, only_python=True, left_out=_LEFT_OUT)
    for folder in filter(None, (plan.time_zones, plan.requirements)):
        files.embed(folder)
    for place in _places({*plan.own_modules, *(name for name in sys.modules if "." not in name)}):
        # An app's other files may be secret. It gets those that its manifest mounts.
        files.embed(place, only_python=place.startswith((f"{APP}/", *_places(["wasmllm_sdk"]))))
    files.importing = False
    sys.dont_write_bytecode = True
    _settle_memory()
    return app


def _settle_memory() -> None:
    """A request copies each page of the snapshot that it writes to, so give it few to write to.

    The collector leaves the snapshot's objects alone, and the heap's scattered gaps are filled, so
    that new objects lie side by side. The allocator uses up its smallest gaps first.
    """
    gc.collect()
    filling: list[object] = []
    filling.append(filling)  # Nothing ever frees a frozen cycle.
    last = side_by_side = 0
    while side_by_side < _ROOMY_GAP_OBJECTS and len(filling) < _MAX_FILLING_OBJECTS:
        filling.append(object())
        side_by_side = side_by_side + 1 if 0 < id(filling[-1]) - last <= 64 else 0
        last = id(filling[-1])
    gc.freeze()


def _places(modules: Iterable[str]) -> list[str]:
    places: list[str] = []
    for name in sorted(modules):
        with suppress(ValueError):  # A module that was made by hand has no specification.
            if found := importlib.util.find_spec(name):
                places += found.submodule_search_locations or [found.origin or ""]
    return [x for x in places if x.startswith("/") and not x.startswith(f"{_STANDARD_LIBRARY}/")]
