"""A WIT interface, answered by plain Python classes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from wasmllm.errors import ComponentError
from wasmllm.sandbox import reading, wit, writing
from wasmllm.sandbox.abi import Context, Handler
from wasmllm.sandbox.types import ResultType, Signature
from wasmllm.sandbox.values import Err, python_name

_MEMBER = re.compile(r"(?:\[(\w+)\]([^.]+)\.?)?(.*)")


@dataclass(frozen=True, eq=False)
class Interface:
    """Binds the interface `name` of wit/ to its implementation; values.py lists the value forms.

    | In WIT | In Python |
    |---|---|
    | function `a-b` | `host.a_b(...)`, on the `host` object that the guest was provided with |
    | constructor of `r` | `host.new_r(...)` |
    | static function `f` of `r` | `host.r_f(...)` |
    | method `f` of `r` | `f(...)` on an object of the class `resources["r"]` |
    | dropping an `r` | its `close()`, if it has one; also when the guest ends without dropping it |

    A resource passed by ownership leaves the guest's table, and the callee must close it. `errors`
    turns exceptions into the error of a `result`. Any other exception traps the guest.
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

    def handler(self, function: str) -> Handler:
        signature = self.declared.functions[function]()
        kind, resource, member = _MEMBER.findall(function)[0]
        owner = self.resources.get(resource) if kind == "method" else self.host
        wit_name = {"constructor": f"new-{resource}", "static": f"{resource}-{member}"}
        attribute = python_name(wit_name.get(kind, member))
        if not hasattr(owner, attribute):
            raise TypeError(f"{owner} needs `{attribute}` to answer {function} of {self.name}")
        return self._handler(signature, None if kind == "method" else owner, attribute)

    def _handler(self, signature: Signature, host: type | None, attribute: str) -> Handler:
        read = reading.sequence_reader(signature.parameters)
        write = writing.writer(signature.result) if signature.result else None
        fallible = isinstance(signature.result, ResultType)
        expected: tuple[type[Exception], ...] = (Err, *self.errors) if fallible else ()

        arity = len(signature.parameters), int(write is not None)

        def handle(context: Context, arguments: int, count: int, result: int, wanted: int) -> None:
            if (count, wanted) != arity:
                raise reading.WrongType
            values = read(context, arguments)
            receiver = context.guest.host(host) if host else values.pop(0)
            if receiver is None:
                raise ComponentError(f"it called {self.name}, which it was not given")
            try:
                value = getattr(receiver, attribute)(*values)
            except expected as error:
                value = Err(self._payload(error))
            if write:
                write(context, value, result)

        return handle

    def _payload(self, error: Exception) -> object:
        if isinstance(error, Err):
            return error.value
        return next(to(error) for kind, to in self.errors.items() if isinstance(error, kind))
