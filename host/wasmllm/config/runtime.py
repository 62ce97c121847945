"""The runtime config: a superset of Spin's file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from wasmllm.config.compute import Compute, LocalCompute, RayCompute, RemoteCompute
from wasmllm.config.limits import Limits
from wasmllm.config.models import ADAPTER_KEYS, ModelSettings
from wasmllm.config.schema import Count, Table, convert, is_stream, read_toml
from wasmllm.config.spin_tables import (
    KeyValueStore,
    LocalDatabase,
    SqliteDatabase,
    VariablesProvider,
)
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ConfigError

DEFAULT_STATE_DIR = Path(".spin")
LOCAL_FILE = "wasmllm.toml"
"""The runtime config that a command reads, from the app's folder, when it is given none."""

_APPS_OWN = ("key_value_store", "sqlite_database", "variables_provider")
_UNSERVED_PROTOCOL = "guests can reach only HTTP servers"
_UNREAD = {
    "log_dir": "guests' output goes to the host's log, on stderr",
    "client_tls": "requests carry no client certificate; SSL_CERT_FILE can name other roots",
    "outbound_http": "see `limits.max_outbound_requests`",
    "outbound_networking": "see `limits.max_outbound_requests`",
    "outbound_mqtt": _UNSERVED_PROTOCOL,
    "outbound_mysql": _UNSERVED_PROTOCOL,
    "outbound_pg": _UNSERVED_PROTOCOL,
    "outbound_redis": _UNSERVED_PROTOCOL,
}
"""Spin's keys that are only reported, with what holds in their place."""


class Tables(Table):
    """The file as written."""

    state_dir: str | None = None
    llm_compute: Compute = LocalCompute()
    models: dict[str, ModelSettings] = {}  # noqa: RUF012 - msgspec copies empty defaults
    tenants: dict[str, TenantSettings] = {}  # noqa: RUF012
    limits: Limits = Limits()
    max_instance_memory: Count | None = None
    """Spin's name for `limits.instance_memory_mib`, in bytes."""
    key_value_store: dict[str, KeyValueStore] = {}  # noqa: RUF012
    sqlite_database: dict[str, SqliteDatabase] = {}  # noqa: RUF012
    variables_provider: tuple[VariablesProvider, ...] = ()


@dataclass(frozen=True)
class RuntimeConfig:
    """A checked file, with the command line's choices laid over it."""

    tables: Tables = field(default_factory=Tables)
    directory: Path = field(default_factory=Path.cwd)
    state_dir: Path = field(default_factory=DEFAULT_STATE_DIR.absolute)
    overrides: Mapping[str, str] = field(default_factory=dict)
    """Model keys given as flags; they apply to every model."""
    file: Path | None = None
    state_dir_is_chosen: bool = False
    """If not, each app keeps its state beside its manifest."""
    notices: tuple[str, ...] = ()
    """A sentence for each of Spin's keys that is not honoured."""

    def resolve(self, path: str) -> Path:
        """A path from the file, where relative means relative to the file."""
        return self.directory / Path(path).expanduser()

    @property
    def models_dir(self) -> Path:
        compute = self.tables.llm_compute
        if isinstance(compute, LocalCompute | RayCompute) and compute.models_dir is not None:
            return self.resolve(compute.models_dir)
        return self.state_dir / "ai-models"

    def model(self, name: str) -> ModelSettings:
        """For an adapter, its base's settings under its own."""
        table = self.tables.models.get(name, ModelSettings())
        if table.base is not None:
            base = self.tables.models.get(table.base, ModelSettings())
            base = structs.replace(base, path=None, hub=None, idle_unload_seconds=None)
            own = {key: getattr(table, key) for key in ADAPTER_KEYS}
            table = structs.replace(base, **{k: v for k, v in own.items() if v is not None})
        return structs.replace(table, **self.overrides)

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
    unread = {key: data.pop(key) for key in _UNREAD if key in data}
    if "config_provider" in data and "variables_provider" not in data:
        data["variables_provider"] = data.pop("config_provider")
    tables = _with_spins_memory_limit(convert(data, Tables, source), data, source)
    notices = tuple(_notices(tables, unread, source))
    convert(dict(overrides or {}), ModelSettings, "the command line")
    directory = path.absolute().parent if path else Path.cwd()
    if state_dir is None and tables.state_dir:
        state_dir = directory / Path(tables.state_dir).expanduser()
    chosen, state_dir = state_dir is not None, (state_dir or default_state_dir).absolute()
    config = RuntimeConfig(tables, directory, state_dir, overrides or {}, path, chosen, notices)
    for name in tables.models:
        problem = _misplaced_adapter(tables, name) or _misplaced_draft(tables, name)
        if problem := problem or _contradiction(config.model(name)):
            raise ConfigError(f"{source}: in `models.{name}`, {problem}")
    return config


def reread_for_apps(config: RuntimeConfig) -> RuntimeConfig:
    """With the tables of state and variables as its file has them now. The rest need a restart."""
    if config.file is None or is_stream(config.file):
        return config
    fresh = load_runtime_config(config.file, overrides=config.overrides)
    tables = structs.replace(
        config.tables, **{key: getattr(fresh.tables, key) for key in _APPS_OWN}
    )
    stale = (
        f"{config.file}: the change to `{key}` needs a restart"
        for key, value in structs.asdict(fresh.tables).items()
        if value != getattr(tables, key)
    )
    return replace(config, tables=tables, notices=(*fresh.notices, *stale))


def _name_local_compute(table: Any) -> None:
    if isinstance(table, dict) and table.get("type", "local") == "local":
        table["type"] = "spin"


def _with_spins_memory_limit(tables: Tables, data: dict[str, Any], source: Path | str) -> Tables:
    if tables.max_instance_memory is None:
        return tables
    if "instance_memory_mib" in data.get("limits", {}):
        raise ConfigError(
            f"{source}: `max_instance_memory` and `limits.instance_memory_mib` are the same "
            "limit; keep one"
        )
    mib = max(1, tables.max_instance_memory >> 20)
    return structs.replace(tables, limits=structs.replace(tables.limits, instance_memory_mib=mib))


def _notices(tables: Tables, unread: dict[str, Any], source: Path | str) -> Iterator[str]:
    networking = unread.get("outbound_networking")
    if isinstance(networking, dict) and networking.get("block_networks"):
        # Refused, since guests could reach what the operator believes to be closed.
        raise ConfigError(
            f"{source}: `outbound_networking.block_networks` cannot be enforced; remove it, and "
            "close those networks in a firewall or name exact `allowed_outbound_hosts`"
        )
    for key in unread:
        yield f"{source}: `{key}` is not honoured: {_UNREAD[key]}"
    for label, database in tables.sqlite_database.items():
        if isinstance(database, LocalDatabase) and database.allow_attach_file:
            key = f"sqlite_database.{label}.allow_attach_file"
            yield f"{source}: `{key}` is not honoured: ATTACH is always denied"


def _misplaced_adapter(tables: Tables, name: str) -> str | None:
    model, defaults = tables.models[name], ModelSettings()
    if model.base is None and model.adapter is None:
        return None
    if model.base is None or model.adapter is None:
        return "`base` (a model's name) and `adapter` (a PEFT LoRA folder) go together; give both"
    base = tables.models.get(model.base, defaults)
    if base.adapter is not None:
        return f"`base` is `{model.base}`, which is an adapter itself; name a whole model"
    if base.remote is not None or isinstance(tables.llm_compute, RemoteCompute):
        return "`base` runs on a remote server; load the adapter there, and ask for it by its name"
    for key, value in structs.asdict(model).items():
        if key not in ADAPTER_KEYS and value != getattr(defaults, key):
            return f"`{key}` belongs to the base, which adapters share; set it for `{model.base}`"
    return None


def _misplaced_draft(tables: Tables, name: str) -> str | None:
    model = tables.models[name]
    if model.draft is None:
        return None
    draft = tables.models.get(model.draft, ModelSettings())
    if model.remote or draft.remote or isinstance(tables.llm_compute, RemoteCompute):
        return "`draft` needs both models in one worker, and one is on a remote server; remove it"
    if model.draft == name or draft.adapter is not None:
        return f"`draft` is `{model.draft}`; name another, smaller model that is not an adapter"
    if not model.speculation:
        return "`draft` is a kind of speculation, and `speculation` is false; keep one"
    return None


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
