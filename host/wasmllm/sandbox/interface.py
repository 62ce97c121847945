"""A WIT interface, answered by plain Python classes."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from wasmllm.errors import ComponentError
from wasmllm.sandbox import wit
from wasmllm.sandbox.guest import Guest
from wasmllm.sandbox.types import HandleType, ResultType, Signature
from wasmllm.sandbox.values import Err, python_name
from wasmllm.sandbox.versions import family, lineage

_MEMBER = re.compile(r"(?:\[(\w+)\]([^.]+)\.?)?(.*)")

Answer = Callable[[Guest, list[Any]], Any]
"""From a call's arguments to its result, whichever way they cross the boundary."""


@dataclass(frozen=True, eq=False)
class Interface:
    """Binds the interface `name` of wit/ to its implementation; values.py lists the value forms.

    | In WIT | In Python |
    |---|---|
    | function `a-b` | `host.a_b(...)`, on the `host` object that the guest was provided with |
    | constructor of `r` | `host.new_r(...)` |
    | static function `f` of `r` | `host.r_f(...)` |
    | method `f` of `r` | `f(...)` on an object of the class `resources["r"]` |
    | the same, if `resources` lacks `r` | `host.r_f(the_object, ...)` |
    | dropping an `r` | its `close()`, if it has one; also when the guest ends without dropping it |

    A resource passed by ownership leaves the guest's table, and the callee must close it. `errors`
    turns exceptions into the error of a `result`. Any other, and any in a call without a `result`,
    ends the guest.
    """

    name: str
    host: type | None = None
    resources: Mapping[str, type] = field(default_factory=dict)
    errors: Mapping[type[Exception], Callable[[Any], object]] = field(default_factory=dict)
    declaration: wit.Declaration | None = None
    """Stands in for the declaration under wit/."""

    @property
    def declared(self) -> wit.Declaration:
        return self.declaration or wit.declarations()[self.name]

    def signature(self, function: str) -> Signature:
        return self.declared.functions[function]()

    def answer(self, function: str) -> Answer:
        kind, resource, member = _MEMBER.findall(function)[0]
        if kind == "method" and resource in self.resources:
            owner, host, name = self.resources.get(resource), None, member
        else:
            name = {"": member, "constructor": f"new-{resource}"}.get(kind, f"{resource}-{member}")
            owner = host = self.host
        if not hasattr(owner, attribute := python_name(name)):
            raise TypeError(f"{owner} needs `{attribute}` to answer {function} of {self.name}")
        fallible = isinstance(self.signature(function).result, ResultType)
        expected: tuple[type[Exception], ...] = (Err, *self.errors)

        def answer(guest: Guest, values: list[Any]) -> Any:
            receiver = guest.host(host) if host else values.pop(0)
            if receiver is None:
                raise ComponentError(f"it called {self.name}, which it was not given")
            try:
                return getattr(receiver, attribute)(*values)
            except expected as error:
                if not fallible:
                    problem = f"its call to {name} failed, and has no way to say so: {error}"
                    raise ComponentError(problem) from None
                return Err(self._payload(error))

        return answer

    def _payload(self, error: Exception) -> object:
        if isinstance(error, Err):
            return error.value
        return next(to(error) for kind, to in self.errors.items() if isinstance(error, kind))


class Offer:
    """Finds what answers an import. A version need declare only what it adds or changes."""

    def __init__(self, interfaces: Iterable[Interface]) -> None:
        self._families: dict[str, list[Interface]] = {}
        for interface in interfaces:
            self._families.setdefault(family(interface.name), []).append(interface)

    def serves(self, name: str) -> bool:
        return bool(self._versions(name))

    def resource(self, name: str, resource: str) -> HandleType:
        for interface in self._versions(name):
            declared = interface.declared.types.get(resource)
            if declared and isinstance(handle := declared(), HandleType):
                return handle
        return HandleType(lineage(name), resource)

    def find(self, name: str, function: str) -> Interface | None:
        candidates = self._versions(name)
        if resource := _MEMBER.findall(function)[0][1]:  # It may have moved between interfaces.
            candidates += self._versions(self.resource(name, resource).interface)
        return next((each for each in candidates if function in each.declared.functions), None)

    def _versions(self, name: str) -> list[Interface]:
        keys = dict.fromkeys((family(name), lineage(name)))
        return [interface for key in keys for interface in self._families.get(key, ())]


def describe(interface: str, function: str) -> str:
    return f"`{function}` of {interface}" if interface else f"`{function}`"


def not_served(what: str) -> ComponentError:
    return ComponentError(f"it called {what}, which this host does not serve")
