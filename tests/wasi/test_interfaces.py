from wasmllm.capabilities import system
from wasmllm.sandbox import wit
from wasmllm.wasi.http import OUTGOING_HANDLER

INTERFACES = (*system.CAPABILITY.interfaces, *system.PREVIEW_1.interfaces, OUTGOING_HANDLER)
EXPORTS = {"wasi:cli/run@0.2.6", "wasi:http/incoming-handler@0.2.6", "wasi:http/handler@0.3.0"}
ONLY_TYPES = {"wasi:cli/types@0.3.0"}
PACKAGES = tuple(
    f"wasi:{name}/" for name in ("cli", "clocks", "filesystem", "http", "io", "random", "snapshot")
)


def test_every_declared_function_is_answered():
    declared = {name for name in wit.declarations() if name.startswith(PACKAGES)}
    assert {interface.name for interface in INTERFACES} == declared - EXPORTS - ONLY_TYPES
    for interface in INTERFACES:
        assert all(map(interface.answer, interface.declared.functions))
