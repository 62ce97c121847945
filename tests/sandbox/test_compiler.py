import logging

import pytest
from wasmtime import wat2wasm

from tests.support import wat
from wasmllm.errors import ComponentError
from wasmllm.sandbox import Err, Guest, Ok, compiler
from wasmllm.sandbox.command import RUN

GLOBAL_AS_FUNCTION = """(component
  (core module $m (global (export "g") i32 (i32.const 0)))
  (core instance $i (instantiate $m))
  (func (export "f") (canon lift (core func $i "g"))))"""
FORGED_VERDICT = """(component
  (core module $m (func $f) (export "{0}" (func $f)) (export "{0}" (func $f)))
  (core instance (instantiate 7)))""".format("section id: 127 (at offset 0xffff)Stack backtrace:")


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "wasmllm")
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache é"))
    return tmp_path / "cache é" / "components"


@pytest.fixture
def run(sandbox, tmp_path, caplog):
    """Builds a command with this status at one path; gives its result and whether it compiled."""

    def run(status):
        caplog.clear()
        path = wat.write_component(tmp_path / "app.wasm", wat.command(f"(i32.const {status})"))
        with sandbox.load(path, [], whole=True).instantiate(Guest("app")) as instance:
            return type(instance.call(*RUN)), "Compiling" in caplog.text

    return run


def test_each_content_is_compiled_once(cache, run):
    assert [run(0), run(0), run(1), run(0)] == [(Ok, True), (Ok, False), (Err, True), (Ok, False)]


def test_a_component_that_is_taken_apart_compiles_only_the_modules_that_changed(
    cache, sandbox, tmp_path
):
    counts = []
    for status in (0, 0, 1):
        text = wat.command(f"(i32.const {status})")
        sandbox.load(wat.write_component(tmp_path / "app.wasm", text), [])
        counts.append(len(list(cache.glob("*.cwasm"))))
    assert counts == [2, 2, 3]


def test_a_cut_entry_is_rebuilt(cache, run):
    run(0)
    (entry,) = cache.glob("*.cwasm")
    entry.write_bytes(entry.read_bytes()[:500])
    assert [run(0), run(0)] == [(Ok, True), (Ok, False)]


def test_an_entry_with_zeros_in_its_code_is_rebuilt_and_never_run(cache, run):
    run(0)
    (entry,) = cache.glob("*.cwasm")
    data = entry.read_bytes()
    start = data.index(bytes(64), 64)
    start += len(data[start:]) - len(data[start:].lstrip(b"\0"))
    entry.write_bytes(data[:start] + bytes(256) + data[start + 256 :])
    assert [run(0), run(0)] == [(Ok, True), (Ok, False)]


def test_native_code_that_others_could_have_written_is_not_loaded(cache, run, caplog):
    run(0)
    cache.chmod(0o777)
    assert run(0) == (Ok, True)
    assert "other users can write" in caplog.text


def test_old_entries_make_room(cache, run, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", 1)
    assert [run(0), run(1), run(1), run(0)] == [(Ok, True), (Err, True), (Err, False), (Ok, True)]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "is not a WebAssembly file"),
        (b"(component)", "is not a WebAssembly file"),
        (wat2wasm("(module (func (result i32)))"), "is not a valid module"),
        (wat2wasm(GLOBAL_AS_FUNCTION), "is not a valid component"),
        (wat2wasm(FORGED_VERDICT), "is not a valid component"),
        (wat2wasm(wat.command("(i64.const 0)")), "is not a valid component"),
        (wat2wasm(wat.command("(i32.const 0)"))[:-9], "is not a valid component"),
    ],
    ids=["empty", "text", "module", "alias", "forged", "body", "cut"],
)
def test_what_cannot_run_is_named_with_what_can(sandbox, tmp_path, content, says):
    (tmp_path / "app.wasm").write_bytes(content)
    with pytest.raises(ComponentError, match=rf"app\.wasm {says}.*runs components of WASI 0\.2"):
        sandbox.load(tmp_path / "app.wasm", [])


def test_a_missing_file_or_a_folder_is_refused(sandbox, tmp_path):
    with pytest.raises(ComponentError, match=r"cannot read .*wasmllm build"):
        sandbox.load(tmp_path / "absent.wasm", [])
    with pytest.raises(ComponentError, match="is not a file"):
        sandbox.load(tmp_path, [])
