"""The plan of a bare core module, whose names say which interfaces it means.

Those of today's canonical ABI name the interface. Those of wit-bindgen 0.2 have a few short names
for Spin's first interfaces, and lay values out in the same way.
"""

from wasmllm.errors import ComponentError
from wasmllm.sandbox.core.outline import Outline
from wasmllm.sandbox.core.plan import (
    FUNCTION,
    PREVIEW_1,
    Builtin,
    CoreType,
    Export,
    Import,
    Lifted,
    Lowered,
    Options,
    Plan,
)
from wasmllm.sandbox.interface import Offer
from wasmllm.sandbox.program import Linkage

_PREVIEW_1_MODULE = "wasi_snapshot_preview1"
_OLD_MODULES = {
    "key-value": "fermyon:spin/key-value",
    "llm": "fermyon:spin/llm",
    "spin-config": "fermyon:spin/config",
    "sqlite": "fermyon:spin/sqlite",
}
_OLD_IMPORTS = {("wasi-outbound-http", "request"): ("fermyon:spin/http", "send-request")}
_BARE_EXPORTS = {
    "handle-http-request": "fermyon:spin/inbound-http#handle-request",
    "handle-cron-event": "handle-cron-event#handle-cron-event",
    "_start": "wasi:cli/run@0.2.0#run",
}
_ALLOCATORS = ("cabi_realloc", "canonical_abi_realloc")
_DROP = "[resource-drop]"


def plan_module(content: bytes, linkage: Linkage) -> Plan:
    outline = Outline(content)
    types = {Export(0, name): kind for name in outline.exports if (kind := outline.function(name))}

    def function(*names: str) -> Export | None:
        return next((Export(0, name) for name in names if Export(0, name) in types), None)

    memory = Export(0, "memory") if outline.has_memory("memory") else None
    options = Options(memory, function(*_ALLOCATORS))
    imports = []
    for module, name, sort, detail, _ in outline.imports:
        if sort != FUNCTION:
            raise ComponentError(
                f"it imports `{name}` of {module}, which is not a function; "
                "link it as a program of its own, without threads"
            )
        if not (linkage.system_wasi and module == _PREVIEW_1_MODULE):
            target = _target(module, name, options, linkage.offer)
            imports.append(Import(module, name, outline.types[detail], target))
    exports: dict[str, dict[str, Lifted]] = {}
    for export in types:
        interface, mark, name = _BARE_EXPORTS.get(export.name, export.name).partition("#")
        if mark and not interface.startswith("cabi_post_"):
            own = options._replace(post_return=function(f"cabi_post_{export.name}"))
            exports.setdefault(interface, {})[name] = Lifted(
                export, own, is_main=export.name == "_start"
            )
    if (initializer := function("_initialize")) and types[initializer] != CoreType(""):
        raise ComponentError("its `_initialize` takes or gives values; rebuild it for WASI")
    return Plan(imports, exports, types, initializer=initializer, memory=memory)


def _target(module: str, name: str, options: Options, offer: Offer) -> Lowered | Builtin:
    if module == _PREVIEW_1_MODULE:
        return Lowered(PREVIEW_1, name.replace("_", "-"), options)
    if name.startswith(_DROP):
        return Builtin("resource.drop", offer.resource(module, name.removeprefix(_DROP)))
    return Lowered(
        *_OLD_IMPORTS.get((module, name), (_OLD_MODULES.get(module, module), name)), options
    )
