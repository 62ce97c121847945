"""Spin's routes, over any number of apps."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import httpx

from wasmllm.config.manifest import Manifest
from wasmllm.config.manifest_tables import StaticResponse
from wasmllm.errors import ConfigError
from wasmllm.wasi.http.fields import TOKEN, Entry
from wasmllm.wasi.http.outbound import CHAINED

_WILDCARDS = ("...", "*")
_SEPARATOR = re.compile(r"([./])")
_WORD, _PARAMETER, _END, _WILDCARD = range(4)


@dataclass(frozen=True)
class Route:
    pattern: str
    target: str | StaticResponse
    """A component's id, or the response."""


@dataclass(frozen=True)
class Mount:
    """A route at its place under its app's base."""

    app: Manifest
    label: str
    route: Route

    @cached_property
    def pattern(self) -> str:
        pattern = "/" + self.route.pattern.removeprefix("/")
        return self.app.base.removesuffix("/") + pattern.removesuffix("/")

    @cached_property
    def wildcard(self) -> bool:
        return self.pattern.endswith(("/...", "/*", ".*"))

    @cached_property
    def parts(self) -> list[str]:
        """Words and `:name`s, with the slash or dot between each two, up to any wildcard."""
        fixed = re.sub(r"/\.\.\.$|/\*$|(?<=\.)\*$", "", self.pattern)
        return _SEPARATOR.split(fixed.strip("/"))

    @cached_property
    def precedence(self) -> tuple[tuple[int, ...], str]:
        """From the left, a word beats a `:name`, which beats a wildcard. Equal means a clash."""
        ranks = [_PARAMETER if part[:1] == ":" else _WORD for part in self.parts[::2] if part]
        return (*ranks, _WILDCARD if self.wildcard else _END), self._matcher.pattern

    def fits(self, path: str) -> bool:
        return self._matcher.fullmatch(path.strip("/")) is not None

    def headers(self, path: str) -> list[Entry]:
        """What Spin tells a guest about how `path` was routed."""
        found = self._matcher.fullmatch(path.strip("/"))
        assert found
        *values, rest = found.groups("")
        rest = f"/{rest}" if rest else ""
        headers = {
            "spin-path-info": rest + "/" if self.wildcard and path.endswith("/") else rest,
            "spin-matched-route": self.pattern,
            "spin-base-path": "/",
            "spin-raw-component-route": self.route.pattern,
            "spin-component-route": self.route.pattern.removesuffix("/..."),
        }
        names = (part[1:] for part in self.parts if part[:1] == ":")
        for name, value in zip(names, values, strict=True):
            headers[f"spin-path-match-{name.lower().replace('_', '-')}"] = value
        return [(name, value.encode()) for name, value in headers.items()]

    @cached_property
    def _matcher(self) -> re.Pattern[str]:
        """A group for each `:name`, which ends at the first of its separator; then the rest."""
        fixed = "".join(
            re.escape(part) if part[:1] != ":" else "([^./]*)" if after == "." else "([^/]+)"
            for part, after in zip(self.parts, [*self.parts[1:], ""], strict=True)
        )
        if not self.wildcard:
            return re.compile(f"{fixed}()")
        follows_a_segment = fixed and not self.pattern.endswith(".*")
        return re.compile(f"{fixed}(?:/(.*))?" if follows_a_segment else f"{fixed}(.*)")


class Router:
    """The apps share one table, in which the earlier app wins a clash.

    Under a host name that begins with an app's label, only that app's routes exist.
    """

    def __init__(self, apps: Sequence[Manifest]) -> None:
        self._apps: dict[str, Manifest] = {}
        self._by_label: dict[str, list[Mount]] = {}
        for app in apps:
            if (label := label_of(app.name)) in self._by_label:
                raise ConfigError(
                    f"two apps are called `{app.name}`, or differ from it only in case and "
                    "punctuation; give each its own name"
                )
            self._apps[label], self._by_label[label] = app, _table(app, label)
        self.mounts = [mount for table in self._by_label.values() for mount in table]
        self._shared = sorted(self.mounts, key=lambda mount: mount.precedence)

    def serves(self, label: str) -> bool:
        return label in self._apps

    def find(self, authority: str, path: str) -> Mount | None:
        table = self._by_label.get(_first_part(authority), self._shared)
        return next((mount for mount in table if mount.fits(path)), None)

    def find_component(self, label: str, host: str) -> Mount | None:
        """The component of an app that `host` names, as if it had the route `/...` and no base."""
        if app := self._apps.get(label):
            for name in app.triggered:
                if f"{name.lower()}{CHAINED}" == host:
                    return Mount(replace(app, base="/"), label, Route("/...", name))
        return None

    def app_at(self, authority: str) -> Manifest | None:
        """The app that the host name picks, or else the first."""
        return self._apps.get(_first_part(authority)) or next(iter(self._apps.values()), None)

    def is_shadowed(self, mount: Mount) -> bool:
        """Whether it can be reached only under its app's host name."""
        winner = next(other for other in self._shared if other.precedence == mount.precedence)
        return winner.app is not mount.app

    def describe(self, url: str) -> Iterator[str]:
        """A line for each route, for a host that listens at `url`."""
        for mount in self.mounts:
            target, origin = mount.route.target, httpx.URL(url)
            if self.is_shadowed(mount):
                origin = origin.copy_with(host=f"{mount.label}.localhost")
            name = target if isinstance(target, str) else "(static)"
            yield f"{mount.app.name}/{name}: {origin}{mount.pattern or '/'}"
        for app in self._apps.values():
            public = [target for _, target in app.routes]
            for name in app.triggered:
                if name not in public:
                    yield f"{app.name}/{name}: http://{name.lower()}{CHAINED} (private)"


def label_of(name: str) -> str:
    """An app's name as the first part of a host name."""
    label = re.sub(r"[\W_]+", "-", name.lower()).strip("-") or "app"
    return label if label.isascii() else f"xn--{label.encode('punycode').decode()}"


def _table(app: Manifest, label: str) -> list[Mount]:
    mounts = [Mount(app, label, Route(*route)) for route in app.routes]
    for mount in mounts:
        faults = [each for each in "".join(mount.parts).split("/") if each in _WILDCARDS]
        faults += [
            each for each in mount.parts if each[:1] == ":" and not TOKEN.fullmatch(each[1:])
        ]
        if faults:
            raise ConfigError(
                f"the route `{mount.route.pattern}` of {app.name} is malformed at `{faults[0]}`; "
                "a route has words and `:name` parts, and may end in `/...`"
            )
    # As in Spin, the last of an app's equal routes wins.
    unique = {mount.precedence: mount for mount in mounts}
    return sorted(unique.values(), key=lambda mount: mount.precedence)


def _first_part(authority: str) -> str:
    first, dot, _ = authority.lower().partition(".")
    return first if dot else ""
