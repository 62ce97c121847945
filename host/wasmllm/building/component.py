"""One run of componentize-py, which imports an app and saves the interpreter's memory."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from wasmllm.building import native
from wasmllm.building.requirements import requirements_of
from wasmllm.building.source import SDK, Source, read_source, top_level
from wasmllm.errors import ComponentError

_ENTRY = "_wasmllm_entry"
_OUR_FILES = rf"/\d+/({_ENTRY}\.py|{SDK}/_runtime/)|/python/importlib/|<frozen importlib"
_OUR_FRAMES = re.compile(rf'  File "({_OUR_FILES}).*\n(    .*\n)*')


@dataclass(frozen=True)
class Recipe:
    """All that a component is made of, but for the app's own files."""

    world: str
    preloaded: list[str]
    requirements: Path | None

    @property
    def packages(self) -> Path:
        return self.requirements or Path(sysconfig.get_path("purelib"))


def sdk_directory() -> Path:
    return _package_directory(SDK)


def build_guest(source: Path, output: Path, world: str | None = None) -> None:
    """Build `source` for one of the SDK's worlds: by default, the one its entry point asks for.

    The app can import what lies beside it, and the packages of a `requirements.txt` there, or
    else this environment's pure-Python packages. A failed build leaves `output` as it was.
    """
    app = read_source(source)
    if output.is_dir() or output.resolve() == source.resolve():
        raise ComponentError(f"cannot write the component over {output}; name a .wasm file")
    recipe = Recipe(world or app.world, sorted(app.libraries), requirements_of(app))
    componentize(app, recipe, output)


def componentize(app: Source, recipe: Recipe, output: Path, *, as_base: bool = False) -> None:
    """A base, for drafts, is built without the app."""
    refusal = recipe.requirements and native.among_requirements(recipe.requirements)
    refusal = refusal or native.among_imports(recipe.packages, app.required)
    if refusal:
        raise ComponentError(f"cannot build {app.path}: {refusal}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".build-", dir=output.parent) as beside,
            tempfile.TemporaryDirectory() as scratch,
        ):
            built = Path(beside, output.name)
            result = _run(None if as_base else app, recipe, Path(scratch), built)
            if result.returncode != 0:
                raise failure(result.stderr, app, recipe)
            built.replace(output)
    except OSError as error:
        raise ComponentError(f"cannot write {output}: {error.strerror}; choose another") from None


def failure(report: str, app: Source, recipe: Recipe) -> ComponentError:
    return ComponentError(f"cannot build {app.path}: {_explain(report, app, recipe)}")


def _run(
    app: Source | None, recipe: Recipe, scratch: Path, output: Path
) -> subprocess.CompletedProcess[str]:
    for name in ("entry", "no-app", "no-environment/site-packages"):
        (scratch / name).mkdir(parents=True)
    # The guest finds each at `/` and its position.
    search = [app.folder if app else scratch / "no-app", scratch / "entry"]
    search += [_package_directory("tzdata"), recipe.packages]
    if recipe.requirements:  # The SDK's own folder may hold all of this environment's packages.
        shutil.copytree(sdk_directory(), scratch / "entry" / SDK)
    else:
        search.insert(3, sdk_directory().parent)
    plan = {
        "module": app and app.path.stem,
        "has_http": recipe.world != "command",
        "own_modules": sorted(app.own_modules) if app else [],
        "preloaded": recipe.preloaded,
        "time_zones": "/2/zoneinfo",
        "requirements": recipe.requirements and "/3",
    }
    (scratch / "entry" / f"{_ENTRY}.py").write_text(
        f"from {SDK} import _runtime\n"
        f"app = _runtime.start(_runtime.Plan(**{plan!a}))\n"
        "def __getattr__(name): return getattr(app, name)\n"
    )
    command = [sys.executable, "-P", "-c", "import componentize_py; componentize_py.script()"]
    # A world for the SDK alone: --world would apply to every copy of it under the search path.
    command += ["--quiet", "componentize", f"--module-worlds={SDK}={recipe.world}"]
    command += [f"--python-path={path}" for path in dict.fromkeys(search)]
    # Without this, componentize-py adds the packages of whichever python3 is on the PATH.
    environment = {"VIRTUAL_ENV": sys.prefix} if sys.prefix != sys.base_prefix else {}
    environment |= {**os.environ, "RUST_BACKTRACE": "0"}
    if recipe.requirements:
        environment["VIRTUAL_ENV"] = str(scratch / "no-environment")
    return subprocess.run(
        [*command, f"--output={output}", "--", _ENTRY],
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
    )


def _package_directory(name: str) -> Path:
    """Found without importing it: it is for guests."""
    specification = importlib.util.find_spec(name)
    if specification is None or specification.origin is None:
        raise ComponentError(f"the package {name} is missing; install wasmllm again")
    return Path(specification.origin).parent


def _explain(report: str, app: Source, recipe: Recipe) -> str:
    """The cause, out of componentize-py's own traceback and the guest's."""
    if recipe.world == "cron" and re.search("attribute '(WasmllmSdkB|IncomingHandler')", report):
        return "it imports `cron` and has no job; put `@cron.handler` above the function to run"
    if re.search("has no attribute '(Run|IncomingHandler)'", report):
        return (
            "it has no entry point; put `@wasmllm_sdk.command` above its main function, or, in "
            "an app that imports `wasmllm_sdk.http`, `@http.handler` above the one that answers "
            "(for Flask or Starlette, call `http.serve(app)`)"
        )
    if re.search("cannot import name 'cron_types'", report):
        return "only the app's main file can have the job; import `wasmllm_sdk.cron` there"
    if re.search(f"cannot import name .* from '{SDK}._bindings", report):
        return (
            "only an HTTP app has `http`, `key_value`, `sqlite` and `variables`; give it a "
            "function with `@http.handler` above it, or do without them"
        )
    if re.search("called trapping stub|which this host does not serve", report):
        return (
            "it calls the host while it is imported, which happens at build time; "
            "move that call into the function that runs"
        )
    missing = re.findall(r"No module named '([\w.]+)'", report)
    names = re.findall(r"cannot import name '(\w+)' from '([\w.]+)'", report)
    for module in [*missing, *(f"{package}.{name}" for name, package in names)]:
        if refusal := native.of_missing([recipe.packages, app.folder], module):
            return refusal
    cause = report.partition("AssertionError: ")[2].partition("\nCaused by:")[0] or report
    # The app's folder is the first of the guest's mounts.
    cause = re.sub(r'(?<=File ")/0/', lambda _: f"{app.path.parent}/", _OUR_FRAMES.sub("", cause))
    if missing and top_level(missing[-1]) in app.packages:
        cause = f"{cause.strip()}\nAdd its package to {app.path.with_name('requirements.txt')}"
    return "\n" + cause.strip()
