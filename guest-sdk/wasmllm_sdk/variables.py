"""Settings and secrets, which the operator gives to the app when it starts."""

from wasmllm_sdk import _host
from wasmllm_sdk._bindings.imports import spin_variables

__all__ = ["VariableError", "get"]


class VariableError(LookupError):
    """The component has no variable of that name."""


@_host.translating(lambda error: VariableError(error.value), "FakeVariables")
def get(name: str) -> str:
    """An entry of the component's `variables` table."""
    return spin_variables.get(_host.text(name, "a variable's name"))
