"""The runtime config's tables for an app's state and variables, which are Spin's."""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from wasmllm.config.schema import Table


class _Typed(Table, tag_field="type"):
    pass


class Unserved(_Typed, forbid_unknown_fields=False):
    """A service that Spin can use and we cannot. It is refused only when an app needs it."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class LocalStore(_Typed, tag="spin"):
    path: str | None = None
    """Without one, the contents end with the host."""


class LocalDatabase(LocalStore, tag="spin"):
    allow_attach_file: bool = False


class EnvironmentProvider(_Typed, tag="env"):
    prefix: str = "SPIN_VARIABLE"
    dotenv_path: str | None = None


class StaticProvider(_Typed, tag="static"):
    values: dict[str, str] = {}


class _Redis(Unserved, tag="redis"): ...


class _Cosmos(Unserved, tag="azure_cosmos"): ...


class _Dynamo(Unserved, tag="aws_dynamo"): ...


class _LibSql(Unserved, tag="libsql"): ...


class _Vault(Unserved, tag="vault"): ...


class _KeyVault(Unserved, tag="azure_key_vault"): ...


KeyValueStore = LocalStore | _Redis | _Cosmos | _Dynamo
SqliteDatabase = LocalDatabase | _LibSql
VariablesProvider = EnvironmentProvider | StaticProvider | _Vault | _KeyVault
