"""`files` and `exclude_files`: every file that a component can read, listed when it starts."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from wasmllm.config.manifest_tables import Component, Placement
from wasmllm.errors import ConfigError

MAX_ENTRIES = 200_000
MAX_DEPTH = 64

_GLOB = re.compile(r"[*?\[]")
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_EVERYTHING = ("**",)
_SHOWN_PATHS = 3


class Mounts:
    """What the manifest names outright is granted wherever it lies. Beneath it, no link leads out,
    and nothing `is_private` is taken along.
    """

    def __init__(
        self, root: Path, component: Component, is_private: Callable[[Path], bool]
    ) -> None:
        self.files: dict[str, Path] = {}
        self.notices: list[str] = []
        self._root = root
        self._is_private = is_private
        self._excluded = [form for text in component.exclude_files for form in _exclusions(text)]
        self._entries = 0
        self._left_out: dict[str, list[str]] = {}
        try:
            for mount in component.files:
                self._place(mount) if isinstance(mount, Placement) else self._match(mount)
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
        for reason, paths in self._left_out.items():
            shown = ", ".join(paths[:_SHOWN_PATHS]) + (", ..." if paths[_SHOWN_PATHS:] else "")
            self.notices.append(f"not mounted, {reason}: {shown}")

    def _match(self, pattern: str) -> None:
        parts = PurePosixPath(pattern).parts
        if ".." in parts or pattern.startswith("/"):
            raise ConfigError(
                f"`{pattern}` leaves the app's folder; give it a place in the guest with "
                '{ source = "...", destination = "/..." }'
            )
        fixed = next((at for at, part in enumerate(parts) if _GLOB.search(part)), None)
        if fixed is None or (self._root / pattern).exists():
            self._place(Placement(pattern, pattern))
        elif not self._add_tree(Path(*parts[:fixed]), PurePosixPath(*parts[:fixed]), parts[fixed:]):
            self.notices.append(f"`{pattern}` matches no file")

    def _place(self, mount: Placement) -> None:
        source, destination = self._root / mount.source, PurePosixPath(mount.destination)
        if ".." in destination.parts:
            raise ConfigError(f"the destination `{destination}` holds `..`; write it in full")
        if source.is_dir():
            self._add_tree(Path(mount.source), destination, _EVERYTHING)
        elif not source.is_file():
            raise ConfigError(f"there is no file or folder {source}; check the path, or build it")
        elif not destination.name or mount.destination.endswith("/"):
            raise ConfigError(f"`{mount.source}` is a file, so its destination needs a file's name")
        else:
            self._add(destination, source.resolve())

    def _add_tree(self, source: Path, destination: PurePosixPath, glob: Sequence[str]) -> int:
        if not (self._root / source).is_dir():
            return 0
        top, count = (self._root / source).resolve(), 0
        for parts, file in self._walk(source, (top,), (), _closure(glob, {0}), glob):
            # Neither its own name nor, for a link, its target's may be excluded.
            names = {source.joinpath(*parts), source / file.relative_to(top)}
            if not any(rule.match(name.as_posix()) for rule in self._excluded for name in names):
                self._add(destination.joinpath(*parts), file)
                count += 1
        return count

    def _walk(
        self,
        source: Path,
        folders: tuple[Path, ...],
        parts: tuple[str, ...],
        places: set[int],
        glob: Sequence[str],
    ) -> Iterator[tuple[tuple[str, ...], Path]]:
        """`folders` leads from the mount's top to this folder; `places` says how far `glob` got."""
        top = folders[0]
        with os.scandir(folders[-1]) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        self._entries += len(entries)
        if self._entries > MAX_ENTRIES or len(parts) > MAX_DEPTH:
            raise ConfigError(
                f"`{source}` has over {MAX_ENTRIES} entries or {MAX_DEPTH} levels; mount less of it"
            )
        for entry in entries:
            reached, here = _advance(glob, places, entry.name), (*parts, entry.name)
            real = Path(os.path.realpath(entry) if entry.is_symlink() else entry.path)
            is_folder = os.path.isdir(real)  # noqa: PTH112 - false for a loop of links too
            if not (reached - {len(glob)} if is_folder else len(glob) in reached):
                continue
            if reason := self._refusal(entry, real, top):
                self._left_out.setdefault(reason, []).append(str(source.joinpath(*here)))
            elif is_folder and real not in folders:
                yield from self._walk(source, (*folders, real), here, reached, glob)
            elif os.path.isfile(real):  # noqa: PTH113
                yield here, real

    def _refusal(self, entry: os.DirEntry[str], real: Path, top: Path) -> str | None:
        passed = [real]
        if entry.is_symlink():
            if not real.is_relative_to(top):
                return "since a link may not lead out of its mount"
            passed += [Path(entry), *real.parents[: len(real.parts) - len(top.parts) - 1]]
        if any(map(self._is_private, passed)):
            return "since state and secrets are granted only by name"
        return "since its name is not UTF-8" if _UNDECODED.search(entry.name) else None

    def _add(self, destination: PurePosixPath, file: Path) -> None:
        self.files["/" + str(destination).lstrip("/")] = file


def _advance(glob: Sequence[str], places: set[int], name: str) -> set[int]:
    """The places in `glob` that one more part of a path leads to."""
    matching = (at for at in places if at < len(glob) and fnmatch.fnmatchcase(name, glob[at]))
    reached = {at + 1 for at in matching}
    return _closure(glob, reached | {at - 1 for at in reached if glob[at - 1] == "**"})


def _closure(glob: Sequence[str], places: set[int]) -> set[int]:
    """Before another part, `**` may stand for no folder at all."""
    for at, part in enumerate(glob[:-1]):
        if part == "**" and at in places:
            places.add(at + 1)
    return places


def _exclusions(pattern: str) -> list[re.Pattern[str]]:
    """As in Spin, `*` passes over `/` here. Unlike in Spin, a folder excludes what it holds."""
    first, *rest = str(PurePosixPath(pattern)).split("**/", 4)
    forms = [first]
    for part in rest:
        forms = [form + folders + part for form in forms for folders in ("", "*/")]
    return [re.compile(fnmatch.translate(form + end)) for form in forms for end in ("", "/*")]
