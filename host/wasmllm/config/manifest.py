"""An app's manifest: either of Spin's versions, in one checked form."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import structs

from wasmllm.config import manifest_tables as tables
from wasmllm.config.manifest_tables import Component, RemoteSource, StaticResponse, Variable
from wasmllm.config.schedule import Schedule
from wasmllm.config.schema import convert, read_toml, suggest
from wasmllm.errors import ConfigError

DEFAULT_NAME = "spin.toml"
MAX_NAME_BYTES = 80
MAX_JOBS = 64
VARIABLE_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")

_DIGEST = re.compile(r"sha256:[0-9a-fA-F]{64}")
_HEADER = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+\n[^\x00-\x08\x0a-\x1f\x7f]*")
_UNREAD = {
    "tool": "it is for other tools",
    "targets": "`wasmllm check` checks against this host alone",
    "profile": "the component's own settings are used",
    "dependencies": "components are not composed, so a call to one fails",
    "dependencies_inherit_configuration": "components are not composed",
}


@dataclass(frozen=True)
class Job:
    component: str
    schedule: Schedule


@dataclass(frozen=True)
class Manifest:
    path: Path
    name: str
    base: str
    variables: Mapping[str, Variable]
    components: Mapping[str, Component]
    routes: Sequence[tuple[str, str | StaticResponse]]
    """Each pattern, with its component's id or its response."""
    notices: Sequence[str]
    """A sentence for each key that is not honoured."""
    version: str = ""
    triggered: Sequence[str] = ()
    """The ids of the components with an HTTP trigger, public or private."""
    wagi: Mapping[str, str] = field(default_factory=dict)
    """The `argv` of each component that has the `wagi` executor."""
    jobs: Sequence[Job] = ()
    timeouts: Mapping[str, float] = field(default_factory=dict)
    """The seconds of each component that has a time limit of its own."""

    @property
    def directory(self) -> Path:
        return self.path.absolute().parent

    @property
    def served(self) -> dict[str, Component]:
        """The components that a request or a schedule can reach."""
        names = [*self.triggered, *(job.component for job in self.jobs)]
        return {name: self.components[name] for name in names}


def apps_in(folder: Path) -> list[Path]:
    """The manifests in its subfolders, if it is a folder of apps and no app itself."""
    if (folder / DEFAULT_NAME).exists():
        return []
    return sorted(folder.glob(f"[!.]*/{DEFAULT_NAME}"))


def locate_manifest(path: Path) -> Path:
    """`path` is the manifest or its folder."""
    found = path / DEFAULT_NAME if path.is_dir() else path
    if not found.exists():
        raise ConfigError(
            f"there is no manifest {found}; name one with `-f`, or make an app with `wasmllm new`"
        )
    return found


def load_manifest(path: Path) -> Manifest:
    path = locate_manifest(path)
    if path.suffix == ".wasm":
        raise ConfigError(f"{path} is a component; name the {DEFAULT_NAME} that gives it a route")
    data = read_toml(path)
    match str(data.get("spin_manifest_version", data.get("spin_version"))):
        case "1":
            manifest = _version_1(path, data)
        case "2":
            manifest = _version_2(path, data)
        case _:
            raise ConfigError(
                f"{path} is not a Spin manifest of version 1 or 2; "
                "begin it with `spin_manifest_version = 2`"
            )
    if problem := next(_problems(manifest), None):
        raise ConfigError(f"{path}: {problem}")
    return manifest


def name_problem(name: str) -> str | None:
    """An app's name appears in logs and metrics, and may name a folder."""
    if not name.strip() or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        return "the app's name is empty or holds a control character; give it one such as my-chat"
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"the app's name is over {MAX_NAME_BYTES} bytes; shorten it"
    return None


def _version_1(path: Path, data: dict[str, Any]) -> Manifest:
    written = convert(data, tables.Version1, path)
    components, triggers = written.upgraded()
    if len(components) < len(triggers):
        raise ConfigError(f"{path}: two components have the same `id`; give each its own")
    notices: list[str] = []
    routes, triggered, wagi = _routes(path, "component[{}].trigger", triggers, components, notices)
    notices += _component_notices(components)
    name, base, variables = written.name, written.trigger.base, written.variables
    return Manifest(
        path, name, base, variables, components, routes, notices, written.version, triggered, wagi
    )


def _version_2(path: Path, data: dict[str, Any]) -> Manifest:
    written = convert({**data, "spin_manifest_version": 2}, tables.Version2, path)
    app, components = written.application, dict(written.component)
    settings = app.trigger.get("http", {})
    base = convert(settings, tables.HttpSettings, path, "application.trigger.http").base
    triggers = convert(
        written.trigger.get("http", []), list[tables.HttpTrigger], path, "trigger.http"
    )
    notices = [
        f"`{table}.{kind}` is not honoured: only HTTP and cron triggers are served"
        for table, kinds in (("trigger", written.trigger), ("application.trigger", app.trigger))
        for kind in kinds
        if kind not in ("http", "cron")
    ]
    routes, triggered, wagi = _routes(path, "trigger.http[{}]", triggers, components, notices)
    jobs = tuple(_jobs(path, written.trigger.get("cron", []), components))
    timeouts = dict(_take_timeouts(path, components))
    notices += [*_unread("application", app), *_component_notices(components)]
    return Manifest(
        path,
        app.name,
        base,
        written.variables,
        components,
        routes,
        notices,
        app.version,
        triggered,
        wagi,
        jobs,
        timeouts,
    )


def _routes(
    path: Path,
    place: str,
    triggers: Sequence[tables.HttpTrigger],
    components: dict[str, Component],
    notices: list[str],
) -> tuple[list[tuple[str, str | StaticResponse]], list[str], dict[str, str]]:
    """The manifest's `routes`, `triggered` and `wagi`. Inline components join `components`."""
    routes: dict[str, str | StaticResponse] = {}
    private, wagi = [], {}
    for index, trigger in enumerate(triggers):
        key, target = place.format(index), trigger.static_response or trigger.component
        if problem := _trigger_problem(trigger, components):
            raise ConfigError(f"{path}: `{key}` {problem}")
        assert target is not None
        if isinstance(target, Component):
            target = _add_inline(components, trigger.id or f"http-trigger{index + 1}", target)
        if trigger.executor and trigger.executor.type == "wagi" and isinstance(target, str):
            wagi[target] = trigger.executor.argv
        if not isinstance(trigger.route, str):
            private.append(target)
            if isinstance(target, StaticResponse):
                notices.append(f"`{key}` is not honoured: only a component can be private")
            continue
        if trigger.route in routes:
            notices.append(f"`{key}` repeats the route {trigger.route}, and replaces the earlier")
        routes[trigger.route] = target
    targets = (each for each in [*routes.values(), *private] if isinstance(each, str))
    return list(routes.items()), list(dict.fromkeys(targets)), wagi


def _jobs(path: Path, written: object, components: dict[str, Component]) -> Iterator[Job]:
    """Inline components join `components`."""
    triggers = convert(written, list[tables.CronTrigger], path, "trigger.cron")
    if len(triggers) > MAX_JOBS:
        raise ConfigError(
            f"{path} has over {MAX_JOBS} cron triggers; let one job do the work of many"
        )
    for index, trigger in enumerate(triggers):
        key, target = f"trigger.cron[{index}]", trigger.component
        if isinstance(target, Component):
            target = _add_inline(components, trigger.id or f"cron-trigger{index + 1}", target)
        elif target not in components:
            raise ConfigError(f"{path}: `{key}` {_undefined(target, components)}")
        try:
            yield Job(target, Schedule.parse(trigger.cron_expression))
        except ConfigError as error:
            raise ConfigError(f"{path}: `{key}.cron_expression`: {error}") from None


def _take_timeouts(path: Path, components: dict[str, Component]) -> Iterator[tuple[str, float]]:
    """Leaves in each `tool` only what is for others."""
    for name, component in components.items():
        if isinstance(component.tool, dict) and "wasmllm" in component.tool:
            others, key = dict(component.tool), f"component.{name}.tool.wasmllm"
            ours = convert(others.pop("wasmllm"), tables.OwnSettings, path, key)
            components[name] = structs.replace(component, tool=others)
            if ours.timeout_seconds:
                yield name, ours.timeout_seconds


def _add_inline(components: dict[str, Component], trigger: str, component: Component) -> str:
    name = f"{trigger}-component"
    while name in components:
        name = f"inline-{name}"
    components[name] = component
    return name


def _undefined(name: str, known: Mapping[str, Component]) -> str:
    remedy = suggest(name, known) if known else "add a table for it"
    return f"names the component `{name}`, which is not defined; {remedy}"


def _trigger_problem(trigger: tables.HttpTrigger, known: Mapping[str, Component]) -> str | None:
    if (trigger.component is None) == (trigger.static_response is None):
        return "needs either a `component` or a `static_response`"
    if not isinstance(trigger.route, str) and not trigger.route.private:
        return "has `private = false`; give it a route such as `/api/...`, or `private = true`"
    if isinstance(trigger.component, str) and trigger.component not in known:
        return _undefined(trigger.component, known)
    if trigger.components or trigger.dependencies:
        # Refused, since a middleware that is left out may be the one that checks passwords.
        return "has `components` or `dependencies`, which are not served; compose them in the build"
    for name, value in (trigger.static_response or StaticResponse()).headers.items():
        if not _HEADER.fullmatch(f"{name}\n{value}"):
            return f"has the malformed header {name!r}; a name is one word, and a value one line"
    return None


def _component_notices(components: Mapping[str, Component]) -> Iterator[str]:
    for name, component in components.items():
        yield from _unread(f"component.{name}", component)


def _unread(key: str, table: object) -> Iterator[str]:
    for name, reason in _UNREAD.items():
        if getattr(table, name, None):
            yield f"`{key}.{name}` is not honoured: {reason}"


def _problems(manifest: Manifest) -> Iterator[str]:
    if problem := name_problem(manifest.name):
        yield problem
    if not manifest.routes and not manifest.jobs:
        yield "it has no public HTTP route, and no cron trigger; add `[[trigger.http]]`"
    for name, variable in manifest.variables.items():
        if variable.required and variable.default is not None:
            yield f"`variables.{name}` is `required` and has a `default`; keep one"
    tables_of_variables = [component.variables for component in manifest.components.values()]
    for table in (manifest.variables, *tables_of_variables):
        for name in table:
            if not VARIABLE_NAME.fullmatch(name):
                yield f"`{name}` cannot name a variable; write it in lower case, as in `api_key`"
    for name, component in manifest.components.items():
        if isinstance(component.source, RemoteSource) and (fault := _fault(component.source)):
            yield f"the `source` of `{name}` {fault}"
        if "\0" in "".join(_paths(component)):
            yield f"a path or command of `{name}` holds a NUL character; remove it"


def _fault(source: RemoteSource) -> str | None:
    if source.registry or source.package or source.version:
        return "is in a registry, which is not read; download it, or give its `url` and `digest`"
    if not (source.url or "").lower().startswith(("http://", "https://")):
        return "needs a `url` that begins with https:// or http://"
    if not _DIGEST.fullmatch(source.digest or ""):
        return "needs a `digest` of the form sha256:<64 hexadecimal digits>"
    return None


def _paths(component: Component) -> Iterator[str]:
    if isinstance(component.source, str):
        yield component.source
    for mount in component.files:
        yield mount if isinstance(mount, str) else mount.source + mount.destination
    if component.build:
        yield component.build.workdir + "".join(component.build.command)
        yield from component.build.watch
