"""What an app imports, where its packages come from, and which of them are native."""

import os
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from wasmllm.building import native
from wasmllm.building.requirements import install_requirements, requirements_of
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
    assert source.required == {"flask"}
    assert "asyncio" in source.libraries


@pytest.mark.parametrize(("later", "required"), [("", set()), ("import again", {"numpy"})])
def test_what_an_optional_module_imports_is_optional(tmp_path, later, required):
    app = f"try: import plots\nexcept ImportError: pass\n{later}"
    write(tmp_path, {"app.py": app, "plots.py": "import numpy", "again.py": "import plots"})
    assert read_source(tmp_path / "app.py").required == required


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/requirements"


def packages_for(folder, app, listed):
    write(folder, {"app.py": app, "requirements.txt": listed})
    return requirements_of(read_source(folder / "app.py"))


def test_requirements_are_installed_once_for_each_content(tmp_path, cache, monkeypatch):
    folder = tmp_path / "my äpp"
    write(folder, {"app.py": "import own", "more.txt": "\ufeff./own-1-py3-none-any.whl"})
    assert requirements_of(read_source(folder / "app.py")) is None
    listed = "--no-index\r\n-r more.txt  # ours\r\n".encode("utf-16")
    write_wheel(folder, "own", {"__init__.py": "first"})
    first = packages_for(folder, "import own", listed)
    assert (first / "own/__init__.py").read_text() == "first"
    carried = [file.read_bytes() for file in first.rglob("*") if file.is_file()]
    assert tmp_path.name.encode() not in b"".join(carried)
    with monkeypatch.context() as without_pip:
        without_pip.delattr("subprocess.run")
        os.utime(first, (0, 0))
        assert (packages_for(folder, "import own", listed), first.is_dir()) == (first, True)

    os.utime(first, (0, 0))
    write_wheel(folder, "own", {"__init__.py": "second"})
    assert (packages_for(folder, "import own", listed) / "own/__init__.py").read_text() == "second"
    assert [path for path in cache.glob(f"{first.name}*") if path.is_dir()] == []


@pytest.mark.parametrize(
    ("line", "edited"),
    [
        ("./own[extra]", "own/templates/page.html"),
        ("./a.whl ; python_version > '3'", "a.whl"),
        ("./a.whl \\\n --hash=sha256:00", "a.whl"),
        ("own @ {folder}/a.whl", "a.whl"),
        ("-f wheels\nown", "wheels/a.whl"),
        ("-r lists/more.txt", "a.whl"),
    ],
)
def test_an_edit_to_what_a_line_names_is_noticed(tmp_path, cache, monkeypatch, line, edited):
    monkeypatch.setattr("wasmllm.building.requirements._install", lambda _, to: to.mkdir())
    folder, found = tmp_path / "my äpp", []
    write(folder, {"requirements.txt": line.format(folder=folder.as_uri())})
    for content, left_by_pip in [("first", "a"), ("first", "b"), ("second", "b")]:
        write(folder, {"lists/more.txt": "./a.whl", edited: content, "own/build/x.py": left_by_pip})
        found.append(install_requirements(folder / "requirements.txt"))
    assert found[0] == found[1] != found[2]


def test_requirements_that_cannot_be_met_leave_nothing(tmp_path, cache):
    with pytest.raises(ComponentError, match=r"(?s)needs a wheel.*absent"):
        packages_for(tmp_path, "import jinja2", "--no-index\nabsent")
    assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("app", "listed"),
    [
        ("import json, wasmllm_sdk", "pytest\nnumpy"),
        ("import jinja2", "spin-sdk == 3.4.1\ncomponentize-py == 0.17.2"),
        ("import jinja2", "jinja2\nwasmllm[ray]>=0.1"),
        ("import jinja2", "-e ../.."),
    ],
)
def test_a_list_of_a_developers_tools_is_not_installed(tmp_path, monkeypatch, app, listed):
    monkeypatch.delattr("subprocess.run")
    assert packages_for(tmp_path, app, listed) is None


@pytest.mark.parametrize(
    ("app", "listed", "warning"),
    [
        ("import jinja2", "./tool-1-py3-none-any.whl", "imports jinja2, which it lacks"),
        ("import jinja2", "./jinja2-1-py3-none-any.whl\n./fast-1-py3-none-any.whl", "native code"),
        ("import jinja2", "jinja2", "pip cannot fetch"),
        ("import jinja2, tool", "./tool-1-py3-none-any.whl", None),
    ],
)
def test_the_environment_stands_in_only_if_it_has_all(
    tmp_path, cache, caplog, app, listed, warning
):
    for name in ("tool", "jinja2"):
        write_wheel(tmp_path, name, {"__init__.py": ""})
    write_wheel(tmp_path, "fast", {"__init__.py": "from . import _fast", COMPILED: b"\x7fELF"})
    packages = packages_for(tmp_path, app, f"--no-index\n{listed}")
    assert (packages is None and warning in caplog.text) if warning else packages.is_dir()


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
