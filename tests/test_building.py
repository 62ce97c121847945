"""What `wasmllm build` says about an app that cannot be built."""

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
