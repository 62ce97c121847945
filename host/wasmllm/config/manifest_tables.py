"""Spin's manifests as they are written, in versions 1 and 2."""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from typing import Annotated, Any, Literal

from msgspec import Meta

from wasmllm.config.schema import Seconds, Table

Unread = dict[str, Any] | list[Any] | None
"""A key of Spin's that is only reported."""


class Variable(Table):
    default: str | None = None
    required: bool = False
    secret: bool = False
    """Needs no handling: no variable's value is ever shown."""
    description: str = ""


class RemoteSource(Table):
    url: str | None = None
    digest: str | None = None
    registry: str | None = None
    package: str | None = None
    version: str | None = None


class Placement(Table):
    source: str
    destination: str


class Build(Table):
    command: str | list[str]
    workdir: str = "."
    watch: list[str] = []


class _Grants(Table, kw_only=True):
    source: str | RemoteSource
    description: str = ""
    environment: dict[str, str] = {}
    files: list[str | Placement] = []
    exclude_files: list[str] = []
    allowed_outbound_hosts: list[str] = []
    allowed_http_hosts: list[str] = []
    key_value_stores: list[str] = []
    sqlite_databases: list[str] = []
    ai_models: list[str] = []
    build: Build | None = None


class OwnSettings(Table):
    """A component's `tool.wasmllm`, which Spin passes over."""

    timeout_seconds: Seconds | None = None


class Component(_Grants, kw_only=True):
    variables: dict[str, str] = {}
    tool: Unread = None
    targets: Unread = None
    profile: Unread = None
    dependencies: Unread = None
    dependencies_inherit_configuration: bool | None = None


class PrivateRoute(Table):
    private: bool


class Executor(Table, forbid_unknown_fields=False):
    type: Literal["http", "spin", "wagi"]
    argv: str = "${SCRIPT_NAME} ${ARGS}"


class StaticResponse(Table):
    status_code: Annotated[int, Meta(ge=200, le=999)] = 200
    headers: dict[str, str] = {}
    body: str = ""


class _Routing(Table, kw_only=True):
    route: str | PrivateRoute
    executor: Executor | None = None


class HttpTrigger(_Routing, kw_only=True):
    id: str = ""
    component: str | Component | None = None
    static_response: StaticResponse | None = None
    components: Unread = None
    dependencies: Unread = None


class CronTrigger(Table):
    component: str | Component
    cron_expression: str
    id: str = ""


class HttpSettings(Table):
    base: str = "/"


class _Details(Table, kw_only=True):
    name: str
    version: str = ""
    description: str = ""
    authors: list[str] = []


class Application(_Details, kw_only=True):
    trigger: dict[str, dict[str, Any]] = {}
    tool: Unread = None
    targets: Unread = None


class Version2(Table):
    spin_manifest_version: int
    application: Application
    trigger: dict[str, list[dict[str, Any]]] = {}
    variables: dict[str, Variable] = {}
    component: dict[str, Component] = {}


class AppTrigger1(Table):
    type: Literal["http"]
    base: str = "/"


class Component1(_Grants, kw_only=True):
    id: str
    trigger: _Routing
    config: dict[str, str] = {}


class Version1(_Details, kw_only=True):
    spin_manifest_version: str | int | None = None
    spin_version: str | int | None = None
    trigger: AppTrigger1
    variables: dict[str, Variable] = {}
    component: list[Component1] = []

    def upgraded(self) -> tuple[dict[str, Component], list[HttpTrigger]]:
        """The components and triggers as version 2 has them."""
        components, triggers = {}, []
        for old in self.component:
            grants = {key: getattr(old, key) for key in _Grants.__struct_fields__}
            components[old.id] = Component(variables=old.config, **grants)
            route, executor = old.trigger.route, old.trigger.executor
            triggers.append(HttpTrigger(route=route, executor=executor, component=old.id))
        return components, triggers
