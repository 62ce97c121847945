"""Which versions of an interface can stand in for one another."""

import functools
import re

_CANDIDATE = re.compile(r"(?<=@0\.2\.0)-rc-2023-(10-18|11-10)$|(?<=@0\.3\.0)-rc-2026-03-15$")
"""The release candidates of WASI that Spin's SDKs have built."""


def family(name: str) -> str:
    """What the names of all compatible versions of an interface share, by semantic versioning."""
    interface, _, version = name.partition("@")
    parts = version.partition("+")[0].split(".")
    if len(parts) != 3 or "-" in parts[2] or parts[:2] == ["0", "0"]:
        return name
    return f"{interface}@0.{parts[1]}" if parts[0] == "0" else f"{interface}@{parts[0]}"


@functools.lru_cache(1024)
def lineage(name: str) -> str:
    """As `family`, but a release candidate counts as the release that came of it."""
    return family(_CANDIDATE.sub("", name))
