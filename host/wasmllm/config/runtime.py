"""The runtime config: a superset of Spin's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import structs

from wasmllm.config.compute import Compute, LocalCompute
from wasmllm.config.limits import Limits
from wasmllm.config.models import ModelSettings
from wasmllm.config.schema import Table, convert, read_toml
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ConfigError

DEFAULT_STATE_DIR = Path(".spin")


class Tables(Table):
    """The file as written."""

    state_dir: str | None = None
    llm_compute: Compute = LocalCompute()
    models: dict[str, ModelSettings] = {}  # noqa: RUF012 - msgspec copies empty defaults
    tenants: dict[str, TenantSettings] = {}  # noqa: RUF012
    limits: Limits = Limits()


@dataclass(frozen=True)
class RuntimeConfig:
    """A checked file, with the command line's choices laid over it."""

    tables: Tables = field(default_factory=Tables)
    directory: Path = field(default_factory=Path.cwd)
    state_dir: Path = field(default_factory=DEFAULT_STATE_DIR.absolute)
    overrides: Mapping[str, str] = field(default_factory=dict)
    """Model keys given as flags; they apply to every model."""

    def resolve(self, path: str) -> Path:
        """A path from the file, where relative means relative to the file."""
        return self.directory / Path(path).expanduser()

    @property
    def models_dir(self) -> Path:
        compute = self.tables.llm_compute
        if isinstance(compute, LocalCompute) and compute.models_dir is not None:
            return self.resolve(compute.models_dir)
        return self.state_dir / "ai-models"

    def model(self, name: str) -> ModelSettings:
        return structs.replace(self.tables.models.get(name, ModelSettings()), **self.overrides)

    def tenant(self, name: str) -> TenantSettings:
        return self.tables.tenants.get(name, TenantSettings())


def load_runtime_config(
    path: Path | None,
    *,
    state_dir: Path | None = None,
    default_state_dir: Path = DEFAULT_STATE_DIR,
    overrides: Mapping[str, str] | None = None,
) -> RuntimeConfig:
    """Read and check a file; without one, every setting has its default."""
    source = path or "the command line"
    data = read_toml(path) if path else {}
    _name_local_compute(data.get("llm_compute"))
    tables = convert(data, Tables, source)
    convert(dict(overrides or {}), ModelSettings, "the command line")
    directory = path.absolute().parent if path else Path.cwd()
    if state_dir is None and tables.state_dir:
        state_dir = directory / Path(tables.state_dir).expanduser()
    state_dir = (state_dir or default_state_dir).absolute()
    config = RuntimeConfig(tables, directory, state_dir, overrides or {})
    for name in tables.models:
        if problem := _contradiction(config.model(name)):
            raise ConfigError(f"{source}: in `models.{name}`, {problem}")
    return config


def _name_local_compute(table: Any) -> None:
    if isinstance(table, dict) and table.get("type", "local") == "local":
        table["type"] = "spin"


def _contradiction(model: ModelSettings) -> str | None:
    if model.path is not None and model.hub is not None:
        return "`path` and `hub` both say where the model is; keep one"
    total, prompt = model.max_total_tokens, model.max_input_tokens
    if total is not None and total <= (prompt or 1):
        return (
            f"`max_total_tokens` ({total}) leaves no room to generate after `max_input_tokens` "
            f"({prompt or 1}); raise the first or lower the second"
        )
    batch, admitted = model.max_batch_size, model.max_concurrent_requests
    if batch is not None and admitted is not None and batch > admitted:
        return (
            f"`max_batch_size` ({batch}) can never be reached with `max_concurrent_requests` "
            f"({admitted}); lower the first or raise the second"
        )
    return None
