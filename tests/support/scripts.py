"""Runs a test's function inside a real guest, on a stock linker and store, through the plugin.

The function sees the names in PRELUDE and its module's upper-case strings and numbers. Arguments,
results and exceptions cross as pickles.
"""

import inspect
import json
import pickle
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from wasmtime import Store, WasiConfig
from wasmtime.component import Component, Linker

import wasmllm
from tests.support.guests import ROOT, built
from tests.support.server import eventually
from wasmllm.sandbox import Sandbox, compiler

PATIENCE_SECONDS = 240
PRELUDE = """
import math, os, pickle, sys, time
from wasmllm_sdk import llm
from wasmllm_sdk._bindings import Err
from wasmllm_sdk._bindings.imports import *

def pause():
    open("/shared/paused", "w").close()
    while os.path.exists("/shared/paused"):
        time.sleep(0.01)

def failure(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except llm.LlmError as error:
        return error
    except Err as error:
        return error.value
"""
EPILOGUE = """
def main():
    try:
        outcome = {name}(*pickle.loads({arguments!r})), None
    except Exception as error:
        outcome = None, error
    with open("/shared/outcome", "wb") as file:
        pickle.dump(outcome, file)
"""


def pause():
    """In a script: wait until the test resumes the guest."""
    raise NotImplementedError


def failure(function, *arguments, **keywords):
    """In a script: the error of a call, or None if it has none."""
    raise NotImplementedError


def scripted_guest():
    return built("tests/support/scripted_guest/app.py")


def write_config(directory, models, more=""):
    """`models` maps each name to a directory, or to the keys of its table."""
    lines = [more]
    for name, model in models.items():
        keys = model if isinstance(model, dict) else {"path": model}
        lines.append(f"[models.{name}]")
        lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in keys.items()]
    path = directory / "runtime-config.toml"
    path.write_text("\n".join(lines))
    return path


@contextmanager
def open_host(directory, models, more=""):
    config = write_config(directory, models, more)
    with Sandbox() as sandbox, wasmllm.LlmPlugin.from_config(config) as plugin:
        yield Host(sandbox, plugin, directory, list(models))


class Host:
    def __init__(self, sandbox, plugin, directory, models):
        self.plugin = plugin
        self._directory, self._models = directory, models
        content = scripted_guest().read_bytes()
        [compiled] = compiler.compile_all(sandbox.engine, Component, [content], "the script")
        self._component = compiled.code
        self._linker = Linker(sandbox.engine)
        self._linker.add_wasip2()
        plugin.add_to_linker(self._linker, self._component)

    def run(self, function, *arguments, **grant):
        with self.start(function, *arguments, **grant) as guest:
            return guest.result()

    @contextmanager
    def start(self, function, *arguments, example=None, **grant):
        """`example` names one whose definitions the function can use."""
        constants = [
            f"{name} = {value!r}"
            for name, value in function.__globals__.items()
            if name.isupper() and isinstance(value, str | int | float)
        ]
        source = [PRELUDE, _example_source(example) if example else "", *constants]
        source.append(textwrap.dedent(inspect.getsource(function)))
        source.append(EPILOGUE.format(name=function.__name__, arguments=pickle.dumps(arguments)))
        shared = Path(tempfile.mkdtemp(dir=self._directory))
        with ThreadPoolExecutor(1) as thread:
            guest = Running(shared, thread.submit(self._run, shared, ["\n".join(source)], **grant))
            try:
                yield guest
            finally:
                while guest.reaches_pause():
                    guest.resume()

    def example(self, name, *arguments, stdin=b"", **grant):
        """What an example prints."""
        shared = Path(tempfile.mkdtemp(dir=self._directory))
        self._run(shared, [_example_source(name), *arguments], stdin, **grant)
        return (shared / "stdout").read_text()

    def status(self, model):
        return next(status for status in self.plugin.status() if model in status.names)

    def _run(self, shared, arguments, stdin=b"", **grant):
        (shared / "stdin").write_bytes(stdin)
        wasi = WasiConfig()
        wasi.argv = ["script", *arguments]
        wasi.preopen_dir(str(shared), "/shared")
        wasi.stdin_file, wasi.stdout_file = shared / "stdin", shared / "stdout"
        wasi.stderr_file = shared / "stderr"
        component = self._component
        run = component.get_export_index("run", component.get_export_index("wasi:cli/run@0.2.6"))
        grant = {"tenant": "test", "models": self._models, **grant}
        with Store(self._linker.engine) as store, self.plugin.attach(store, **grant):
            store.set_wasi(wasi)
            store.set_epoch_deadline(1 << 40)
            result = self._linker.instantiate(store, component).get_func(store, run)(store)
        assert result.tag == "ok", (shared / "stderr").read_text()


class Running:
    def __init__(self, shared, future):
        self._shared, self._future = shared, future

    def reaches_pause(self):
        """Wait until the guest pauses, or ends."""
        paused = self._shared / "paused"
        eventually(lambda: paused.exists() or self._future.done(), PATIENCE_SECONDS)
        return not self._future.done()

    def resume(self):
        (self._shared / "paused").unlink()

    def result(self):
        self._future.result(PATIENCE_SECONDS)
        value, error = pickle.loads((self._shared / "outcome").read_bytes())
        if error is not None:
            raise error
        return value


def _example_source(name):
    return (ROOT / "examples" / name / "app.py").read_text()
