"""The plugin in someone else's host, with a guest that no tool of ours has built."""

import subprocess
import sys

import pytest
from wasmtime import Engine, Store, WasmtimeError
from wasmtime.component import Component, Linker

import wasmllm
from tests.support import wat
from tests.support.guests import ROOT
from tests.support.hub import MINILM, snapshot
from tests.support.scripts import write_config
from tests.support.tiny_models import tiny_model


def spin_guest(path, interface="fermyon:spin/llm@2.0.0", top_k="u32"):
    """Succeeds if `infer("llama2-chat", "llama", 1 token)` does, and says that it made one."""
    imports = f"""
      (import "{interface}" (instance $llm
        (type $_params (record
          (field "max-tokens" u32) (field "repeat-penalty" f32)
          (field "repeat-penalty-last-n-token-count" u32) (field "temperature" f32)
          (field "top-k" {top_k}) (field "top-p" f32)))
        (export "inferencing-params" (type $params (eq $_params)))
        (type $_usage (record (field "prompt-token-count" u32) (field "generated-token-count" u32)))
        (export "inferencing-usage" (type $usage (eq $_usage)))
        (type $_result (record (field "text" string) (field "usage" $usage)))
        (export "inferencing-result" (type $result (eq $_result)))
        (type $_error (variant
          (case "model-not-supported") (case "runtime-error" string) (case "invalid-input" string)))
        (export "error" (type $error (eq $_error)))
        (export "infer" (func
          (param "model" string) (param "prompt" string) (param "params" (option $params))
          (result (result $result (error $error)))))))
      (core func $infer (canon lower (func $llm "infer") {wat.OPTIONS}))"""
    core_imports = """
      (import "host" "infer" (func $infer (param i32 i32 i32 i32 i32 i32 f32 i32 f32 i32 f32 i32)))
      (data (i32.const 0) "llama2-chat")"""
    body = """
      (call $infer (i32.const 0) (i32.const 11) (i32.const 0) (i32.const 5)
        (i32.const 1) (i32.const 1) (f32.const 0) (i32.const 0) (f32.const 0) (i32.const 0)
        (f32.const 0) (i32.const 64))
      (i32.or (i32.load8_u (i32.const 64)) (i32.ne (i32.load (i32.const 80)) (i32.const 1)))"""
    return wat.write_component(path, wat.command(body, imports, ["infer"], core_imports))


def embedding_guest(path, texts):
    """Succeeds if it gets a vector of "embedder" for each of that many texts."""
    imports = f"""
      (import "fermyon:spin/llm@2.0.0" (instance $llm
        (type $_usage (record (field "prompt-token-count" u32)))
        (export "embeddings-usage" (type $usage (eq $_usage)))
        (type $_result (record (field "embeddings" (list (list f32))) (field "usage" $usage)))
        (export "embeddings-result" (type $result (eq $_result)))
        (type $_error (variant
          (case "model-not-supported") (case "runtime-error" string) (case "invalid-input" string)))
        (export "error" (type $error (eq $_error)))
        (export "generate-embeddings" (func
          (param "model" string) (param "text" (list string))
          (result (result $result (error $error)))))))
      (core func $embed (canon lower (func $llm "generate-embeddings") {wat.OPTIONS}))"""
    spans = r"\00\00\00\00\01\00\00\00" * texts
    core_imports = f"""
      (import "host" "embed" (func $embed (param i32 i32 i32 i32 i32)))
      (data (i32.const 0) "embedder") (data (i32.const 128) "{spans}")"""
    body = f"""
      (call $embed (i32.const 0) (i32.const 8) (i32.const 128) (i32.const {texts}) (i32.const 64))
      (i32.or (i32.load8_u (i32.const 64))
        (i32.ne (i32.load (i32.const 72)) (i32.const {texts})))"""
    return wat.write_component(path, wat.command(body, imports, ["embed"], core_imports))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("plugin"), {"llama2-chat": tiny_model()})


@pytest.fixture(scope="module")
def plugin(config):
    with wasmllm.LlmPlugin.from_config(str(config)) as opened:
        yield opened


def linked(plugin, path):
    engine = Engine()
    component, linker, store = Component.from_file(engine, str(path)), Linker(engine), Store(engine)
    linker.add_wasip2()
    plugin.add_to_linker(linker, component)
    run = component.get_export_index("run", component.get_export_index("wasi:cli/run@0.2.0"))
    return store, lambda: linker.instantiate(store, component).get_func(store, run)(store).tag


@pytest.mark.parametrize("interface", ["fermyon:spin/llm@2.0.0", "fermyon:spin/llm"])
@pytest.mark.parametrize(("models", "outcome"), [(["llama2-chat"], "ok"), (["other"], "err")])
def test_a_stock_linker_serves_what_was_granted(plugin, tmp_path, interface, models, outcome):
    store, run = linked(plugin, spin_guest(tmp_path / "app.wasm", interface))
    with plugin.attach(store, tenant="shop", models=models):
        assert run() == outcome


def test_a_store_has_no_models_outside_the_block(plugin, tmp_path):
    store, run = linked(plugin, spin_guest(tmp_path / "app.wasm"))
    with plugin.attach(store, tenant="shop", models="llama2-chat"):
        assert run() == "ok"
    with pytest.raises(WasmtimeError, match="attach"):
        run()


def test_an_import_of_the_wrong_type_is_refused_when_it_is_linked(plugin, tmp_path):
    with pytest.raises(wasmllm.ComponentError, match="`infer` of fermyon:spin/llm"):
        linked(plugin, spin_guest(tmp_path / "app.wasm", top_k="s32"))


def test_embeddings_that_the_host_may_hold_reach_the_guest(tmp_path):
    """With wasmtime's copies they take about twice the limit."""
    models = {"embedder": snapshot(MINILM)}
    config = write_config(tmp_path, models, "[limits]\nhost_memory_mib = 1")
    guest = embedding_guest(tmp_path / "guest.wasm", 64)
    with wasmllm.LlmPlugin.from_config(config) as plugin:
        assert plugin.run(guest, tenant="a", models=models) == 0
        store, run = linked(plugin, guest)
        with plugin.attach(store, tenant="a", models=models):
            assert run() == "ok"


def test_the_example_host_runs_a_guest(config, tmp_path):
    host = ROOT / "examples" / "own-host" / "host.py"
    command = [sys.executable, host, config, spin_guest(tmp_path / "app.wasm")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_public_names():
    assert wasmllm.__all__ == ["ComponentError", "ConfigError", "LlmPlugin", "WasmllmError"]
    assert [name for name in vars(wasmllm.LlmPlugin) if name[0] != "_"] == [
        "from_config",
        "close",
        "add_to_linker",
        "attach",
        "run",
        "status",
    ]
    assert not hasattr(wasmllm, "Plugin")


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("wasmllm", "wasmtime numpy"),
        ("wasmllm.cli.run", "torch transformers tokenizers huggingface_hub httpx starlette ray"),
    ],
)
def test_importing_stays_light(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(heavy.split()) & set(loaded) == set()
