"""A wasmtime host of your own, whose guests can use models.

python host.py RUNTIME_CONFIG COMPONENT
"""

import sys

from wasmtime import Engine, Store, WasiConfig
from wasmtime.component import Component, Linker

import wasmllm


def main(runtime_config: str, path: str) -> bool:
    engine = Engine()
    component = Component.from_file(engine, path)
    interface = next(name for name in component.type.exports(engine) if "wasi:cli/run" in name)
    run = component.get_export_index("run", component.get_export_index(interface))

    with wasmllm.LlmPlugin.from_config(runtime_config) as plugin:
        linker = Linker(engine)
        linker.add_wasip2()
        plugin.add_to_linker(linker, component)

        store = Store(engine)
        wasi = WasiConfig()
        wasi.inherit_stdout()
        wasi.inherit_stderr()
        store.set_wasi(wasi)
        with plugin.attach(store, tenant="example", models=["llama2-chat"], timeout=120):
            instance = linker.instantiate(store, component)
            return instance.get_func(store, run)(store).tag == "ok"


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
