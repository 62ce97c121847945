"""What an app imports, where its packages come from, and which of them are native."""

import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from wasmllm.building import native
from wasmllm.building.requirements import install_requirements
from wasmllm.building.source import read_source
from wasmllm.errors import ComponentError

COMPILED = "_fast.cpython-314-x86_64-linux-gnu.so"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def package(name, files, requires=()):
    """The files of a wheel, which are also those of an installed package."""
    info = f"{name}-1.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {f"{name}/{path}": content for path, content in files.items()}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}


def write_wheel(folder, name, files):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, content in package(name, files).items():
            wheel.writestr(path, content)


def test_an_apps_imports_are_followed_through_its_own_files(tmp_path):
    app = (
        "\ufefffrom wasmllm_sdk import http\r\nimport importlib, routes\r\n"
        "try:\r\n import ujson\r\nexcept ImportError: pass\r\n"
        "async def load(name): return importlib.import_module(f'plugins.{name}')\r\n"
        "if __name__ == '__main__':\r\n import uvicorn\r\n"
    )
    newer_python = "type Id = int\nfrom jinja2 import (\n  Template,\n)\nt'{1}'"
    files = {"routes.py": "import flask", "plugins/a.py": newer_python, "unused.py": "import torch"}
    write(tmp_path, {"app.py": app, **files})
    source = read_source(tmp_path / "app.py")
    assert (source.world, source.own_modules) == ("http", {"app", "routes", "plugins"})
    assert source.packages == ["flask", "jinja2", "ujson"]
    assert source.required == {"wasmllm_sdk", "wasmllm_sdk.http", "importlib", "flask"}
    assert "asyncio" in source.libraries


def test_requirements_are_installed_once_for_each_content(tmp_path, monkeypatch):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "my äpp").mkdir()
    assert install_requirements(folder) is None
    listed = "--no-index\r\n-r more.txt  # ours\r\n".encode("utf-16")
    write(folder, {"requirements.txt": listed, "more.txt": "\ufeff./own-1-py3-none-any.whl"})
    write_wheel(folder, "own", {"__init__.py": "first"})
    first = install_requirements(folder)
    assert (first / "own/__init__.py").read_text() == "first"
    with monkeypatch.context() as without_pip:
        without_pip.delattr("subprocess.run")
        assert install_requirements(folder) == first

    write_wheel(folder, "own", {"__init__.py": "second"})
    assert (install_requirements(folder) / "own/__init__.py").read_text() == "second"


@pytest.mark.parametrize(
    ("listed", "said"),
    [("--no-index\nabsent", "(?s)needs a wheel.*absent"), ("flask\nwasmllm>=0.1", "take it out")],
)
def test_requirements_that_cannot_be_met_leave_nothing(tmp_path, monkeypatch, listed, said):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path, {"requirements.txt": listed})
    with pytest.raises(ComponentError, match=said):
        install_requirements(tmp_path)
    assert not [path for path in tmp_path.glob("cache/requirements/*") if path.is_dir()]


@pytest.mark.parametrize(
    ("files", "is_native"),
    [
        ({"__init__.py": "from ._fast import f"}, True),
        ({"__init__.py": "from . import core", "core.py": "import engine._fast"}, True),
        ({"__init__.py": "try: from . import _fast\nexcept ImportError: raise OSError"}, True),
        ({"__init__.py": "try: from ._fast import f\nexcept ImportError: f = len"}, False),
        ({"__init__.py": "if SLOW: from .slow import f\nelse: from ._fast import f"}, False),
        ({"__init__.py": "from ._fast import f", "_fast.py": ""}, False),
        ({"__init__.py": "from ._fast import f", COMPILED: b"\0asm"}, False),
    ],
)
def test_a_package_is_native_only_if_it_has_no_python_to_fall_back_on(tmp_path, files, is_native):
    write(tmp_path, package("engine", {COMPILED: b"\x7fELF", **files}))
    write(tmp_path, package("car", {"__init__.py": ""}, ["engine>=1"]))
    refusal = native.among_requirements(tmp_path)
    assert refusal.startswith("engine, which car needs, has") if is_native else refusal is None


def test_real_packages_with_optional_native_code_are_let_through():
    environment = Path(distribution("pydantic").locate_file(""))
    assert native.among_imports(environment, ["jinja2", "markupsafe", "requests", "yaml"]) is None
    assert "pydantic-core has" in native.of_missing([environment], "pydantic_core._pydantic_core")
