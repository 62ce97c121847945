"""What `up` and `check` say of the models that apps were granted."""

from wasmllm.config.compute import RayCompute
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.models import inventory


def describe_model(config: RuntimeConfig, name: str) -> inventory.Entry:
    """A Ray cluster's models lie on its own machines, so they are taken to be there."""
    compute = config.tables.llm_compute
    if isinstance(compute, RayCompute) and not config.model(name).remote:
        return inventory.Entry(name, "Ray Serve", "remote")
    return inventory.describe(config, name)


def summary(model: inventory.Entry) -> str:
    if model.problem:
        return f"{model.name}: {model.problem}"
    return f"{model.name}: {model.source} ({model.runs_as or model.state.replace('-', ' ')})"
