"""A component's variables: Spin's interface in its three versions, and wasi:config."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from wasmllm.capabilities import Capability, Grants
from wasmllm.config.manifest import VARIABLE_NAME
from wasmllm.sandbox import Err, Guest, Interface, Variant

_LONGEST_CHECKED = 4096
"""The pattern holds the GIL, and takes memory for each word of a name."""


@dataclass(frozen=True)
class Variables:
    values: Mapping[str, str] = field(repr=False)

    def get(self, name: str) -> str:
        return self._find(name, malformed="invalid-name", unknown="undefined")

    def get_config(self, name: str) -> str:
        return self._find(name, malformed="invalid-key", unknown="provider")

    def _find(self, name: str, malformed: str, unknown: str) -> str:
        if name in self.values:
            return self.values[name]
        if len(name) <= _LONGEST_CHECKED and not VARIABLE_NAME.fullmatch(name):
            raise Err(Variant(malformed, f"{name[:100]!r} is not a name such as `api_key`"))
        remedy = "add it to the component's `variables` in spin.toml"
        raise Err(Variant(unknown, f"there is no variable {name[:100]!r}; {remedy}"))


@dataclass(frozen=True)
class WasiConfig:
    values: Mapping[str, str] = field(repr=False)

    def get(self, name: str) -> str | None:
        return self.values.get(name)

    def get_all(self) -> list[tuple[str, str]]:
        return list(self.values.items())


def _prepare(guest: Guest, grants: Grants) -> None:
    guest.provide(Variables(grants.variables))
    guest.provide(WasiConfig(grants.variables))


_INTERFACES = (
    Interface("spin:variables/variables@3.0.0", Variables),
    Interface("fermyon:spin/variables@2.0.0", Variables),
    Interface("fermyon:spin/config", Variables),
    Interface("wasi:config/store@0.2.0-draft-2024-09-27", WasiConfig),
)
CAPABILITY = Capability(_INTERFACES, lambda _: _prepare)
