"""Spin's routes, over any number of apps."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import httpx

from wasmllm.config.manifest import Manifest
from wasmllm.config.manifest_tables import StaticResponse
from wasmllm.errors import ConfigError
from wasmllm.wasi.http.fields import TOKEN, Entry

_WILDCARDS = ("...", "*")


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
        return self.pattern.rpartition("/")[2] in _WILDCARDS

    @cached_property
    def segments(self) -> list[str]:
        segments = _segments(self.pattern)
        return segments[:-1] if self.wildcard else segments

    @cached_property
    def precedence(self) -> list[tuple[int, str]]:
        """From the left, a word beats a `:name`, which beats a wildcard. Equal means a clash."""
        ranks = [(1, "") if segment[:1] == ":" else (0, segment) for segment in self.segments]
        return [*ranks, (2, "")] if self.wildcard else ranks

    def fits(self, segments: list[str]) -> bool:
        if len(segments) != len(self.segments) and not (
            self.wildcard and len(segments) > len(self.segments)
        ):
            return False
        return all(
            ours == theirs or (theirs and ours[:1] == ":")
            for ours, theirs in zip(self.segments, segments, strict=False)
        )

    def headers(self, path: str) -> list[Entry]:
        """What Spin tells a guest about how `path` was routed."""
        segments = _segments(path)
        rest = "".join(f"/{segment}" for segment in segments[len(self.segments) :])
        headers = {
            "spin-path-info": rest + "/" if self.wildcard and path.endswith("/") else rest,
            "spin-matched-route": self.pattern,
            "spin-base-path": "/",
            "spin-raw-component-route": self.route.pattern,
            "spin-component-route": self.route.pattern.removesuffix("/..."),
        }
        for ours, theirs in zip(self.segments, segments, strict=False):
            if ours[:1] == ":":
                headers[f"spin-path-match-{ours[1:].lower().replace('_', '-')}"] = theirs
        return [(name, value.encode()) for name, value in headers.items()]


class Router:
    """The apps share one table, in which the earlier app wins a clash.

    Under a host name that begins with an app's label, only that app's routes exist.
    """

    def __init__(self, apps: Sequence[Manifest]) -> None:
        self._by_label: dict[str, list[Mount]] = {}
        for app in apps:
            if (label := _label(app.name)) in self._by_label:
                raise ConfigError(
                    f"two apps are called `{app.name}`, or differ from it only in case and "
                    "punctuation; give each its own name"
                )
            self._by_label[label] = _table(app, label)
        self.mounts = [mount for table in self._by_label.values() for mount in table]
        self._shared = sorted(self.mounts, key=lambda mount: mount.precedence)

    def find(self, authority: str, path: str) -> Mount | None:
        label, dot, _ = authority.lower().partition(".")
        table = self._by_label.get(label, self._shared) if dot else self._shared
        segments = _segments(path)
        return next((mount for mount in table if mount.fits(segments)), None)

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


def _label(name: str) -> str:
    """An app's name as the first part of a host name."""
    label = re.sub(r"[\W_]+", "-", name.lower()).strip("-") or "app"
    return label if label.isascii() else f"xn--{label.encode('punycode').decode()}"


def _table(app: Manifest, label: str) -> list[Mount]:
    mounts = [Mount(app, label, Route(*route)) for route in app.routes]
    for mount in mounts:
        for segment in mount.segments:
            if segment in _WILDCARDS or (segment[:1] == ":" and not TOKEN.fullmatch(segment[1:])):
                raise ConfigError(
                    f"the route `{mount.route.pattern}` of {app.name} is malformed at `{segment}`; "
                    "a route has words and `:name` parts, and may end in `/...`"
                )
    # As in Spin, the last of an app's equal routes wins.
    unique = {tuple(mount.precedence): mount for mount in mounts}
    return sorted(unique.values(), key=lambda mount: mount.precedence)


def _segments(path: str) -> list[str]:
    trimmed = path.strip("/")
    return trimmed.split("/") if trimmed else []
