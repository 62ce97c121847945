"""What `wasmllm build` says about an app that cannot be built."""

from importlib.metadata import distribution

import pytest

from wasmllm.building import build_guest
from wasmllm.errors import ComponentError


@pytest.mark.parametrize(
    ("name", "output", "said"),
    [
        ("app.txt", "app.wasm", "not a Python file"),
        ("json.py", "app.wasm", "rename it"),
        ("app.v2.py", "app.wasm", "rename it"),
        ("app.py", "app.py", "name a .wasm file"),
        ("app.py", ".", "name a .wasm file"),
        ("app.py", "app.py/app.wasm", "cannot write"),
    ],
)
def test_a_wrong_name_is_refused_at_once(tmp_path, name, output, said):
    (tmp_path / name).write_text("kept")
    with pytest.raises(ComponentError, match=said):
        build_guest(tmp_path / name, tmp_path / output)
    assert (tmp_path / name).read_text() == "kept"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ComponentError, match=r"no file .*app\.py"):
        build_guest(tmp_path / "app.py", tmp_path / "app.wasm")


def test_a_call_at_the_top_level_is_explained_and_the_last_build_is_kept(tmp_path):
    source, output = tmp_path / "app.py", tmp_path / "app.wasm"
    source.write_text("from wasmllm_sdk import llm\nllm.infer('model', 'hi')")
    output.write_text("the last build")
    with pytest.raises(ComponentError, match="at build time") as refusal:
        build_guest(source, output)
    assert "\n" not in str(refusal.value)
    assert output.read_text() == "the last build"
    assert not list(tmp_path.glob(".build-*"))


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("import numpy as np", "numpy has native code.*`array`"),
        ("from pydantic import BaseModel", "pydantic-core, which pydantic needs, has .*pydantic<2"),
        ("from PIL import Image", "pil has native code.*`llm.Image`"),
        ("def later():\n    import helper", "numpy has native code"),
    ],
)
def test_native_code_is_named_before_anything_is_built(tmp_path, monkeypatch, statement, said):
    monkeypatch.delattr("subprocess.run")
    monkeypatch.setattr("sysconfig.get_path", lambda _: distribution("numpy").locate_file(""))
    (tmp_path / "helper.py").write_text("import numpy")
    (tmp_path / "app.py").write_text(statement)
    with pytest.raises(ComponentError, match=said):
        build_guest(tmp_path / "app.py", tmp_path / "app.wasm")
