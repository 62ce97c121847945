"""What `up` and `check` say of the models that apps were granted."""

from collections.abc import Sequence

from wasmllm.config.compute import RayCompute
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.models import inventory


def describe_models(config: RuntimeConfig, names: Sequence[str]) -> list[inventory.Entry]:
    """A Ray cluster's models lie on its own machines, so they are taken to be there."""
    if not isinstance(config.tables.llm_compute, RayCompute):
        return inventory.describe_each(config, names)
    return [
        inventory.describe(config, name)
        if config.model(name).remote
        else inventory.Entry(name, "Ray Serve", "remote")
        for name in names
    ]


def summary(model: inventory.Entry) -> str:
    if model.problem:
        return f"{model.name}: {model.problem}"
    line = f"{model.name}: {model.source} ({model.runs_as or model.state.replace('-', ' ')})"
    return f"{line}; {model.notice}" if model.notice else line
