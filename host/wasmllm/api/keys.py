"""From an API key to its tenant."""

import hashlib
from dataclasses import dataclass, replace

from wasmllm.api.errors import ApiError
from wasmllm.api.origins import Origins
from wasmllm.config import secrets
from wasmllm.config.runtime import RuntimeConfig
from wasmllm.config.tenants import TenantSettings
from wasmllm.errors import ConfigError

ANONYMOUS = "default"
"""The tenant of every request to a server without keys."""


@dataclass(frozen=True)
class Tenant:
    name: str
    models: tuple[str, ...] | None
    is_admin: bool

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Keys:
    """Kept as digests, so the time that a look-up takes says nothing about a key."""

    def __init__(self, config: RuntimeConfig, origins: Origins) -> None:
        self._origins = origins
        self._anonymous = Tenant(ANONYMOUS, config.tenant(ANONYMOUS).models, is_admin=True)
        self._tenants: dict[bytes, Tenant] = {}
        for name, table in config.tables.tenants.items():
            tenant = Tenant(name, table.models, table.admin)
            for key in _keys_of(name, table):
                if (owner := self._tenants.setdefault(_digest(key.encode()), tenant)) != tenant:
                    raise ConfigError(
                        f"the tenants `{owner.name}` and `{name}` have the same API key; give "
                        "each its own"
                    )

    @property
    def are_required(self) -> bool:
        return bool(self._tenants)

    @property
    def tenant_count(self) -> int:
        return len(set(self._tenants.values())) or 1

    def identify(self, headers: dict[bytes, bytes]) -> Tenant:
        if not self.are_required:
            if (origin := headers.get(b"origin")) is None:
                return self._anonymous
            # Any page that the operator's browser opens can post to loopback.
            if self._origins.allows(origin):
                return replace(self._anonymous, is_admin=False)
            message = "this page's origin may not call the server; name it with --cors-origin"
            raise ApiError(403, "permission_denied", message)
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and (tenant := self._tenants.get(_digest(key.strip()))):
            return tenant
        message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
        raise ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def _keys_of(name: str, table: TenantSettings) -> list[str]:
    keys = [secrets.checked(key, f"tenants.{name}.api_keys") for key in table.api_keys]
    if table.api_keys_env is not None:
        where = f"tenants.{name}.api_keys_env"
        listed = secrets.from_environment(table.api_keys_env, where).split(",")
        keys += [secrets.checked(key, where) for key in listed]
    if not all(keys):
        raise ConfigError(f"the tenant `{name}` has an empty API key; remove it")
    return keys


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
