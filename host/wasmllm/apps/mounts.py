"""`files` and `exclude_files`: every file that a component can read, listed when it starts."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import wcmatch.glob

from wasmllm.config.manifest_tables import Component, Placement
from wasmllm.errors import ConfigError

MAX_ENTRIES = 200_000
MAX_DEPTH = 64

_GLOB = re.compile(r"[*?\[]")
_GLOB_RULES = wcmatch.glob.GLOBSTAR | wcmatch.glob.DOTGLOB | wcmatch.glob.CASE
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
        # A folder is entered only if something in it could match.
        stems = [glob[:end] for end in range(1, len(glob) + (glob[-1] == "**"))[: MAX_DEPTH + 1]]
        for parts, file in self._walk(source, (top,), (), _compile(stems), _compile([glob])):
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
        wants_folder: Callable[[str], bool],
        wants_file: Callable[[str], bool],
    ) -> Iterator[tuple[tuple[str, ...], Path]]:
        """`folders` leads from the mount's top to this folder."""
        top = folders[0]
        with os.scandir(folders[-1]) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        self._entries += len(entries)
        if self._entries > MAX_ENTRIES or len(parts) > MAX_DEPTH:
            raise ConfigError(
                f"`{source}` has over {MAX_ENTRIES} entries or {MAX_DEPTH} levels; mount less of it"
            )
        for entry in entries:
            here = (*parts, entry.name)
            real = Path(os.path.realpath(entry) if entry.is_symlink() else entry.path)
            is_folder = os.path.isdir(real)  # noqa: PTH112 - false for a loop of links too
            if not (wants_folder if is_folder else wants_file)("/".join(here)):
                continue
            if reason := self._refusal(entry, real, top):
                self._left_out.setdefault(reason, []).append(str(source.joinpath(*here)))
            elif is_folder and real not in folders:
                yield from self._walk(source, (*folders, real), here, wants_folder, wants_file)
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


def _compile(globs: Iterable[Sequence[str]]) -> Callable[[str], bool]:
    """In Spin a backslash, and `^` or `:` after `[`, stand for themselves."""
    texts = [re.sub(r"\\|(?<=\[)[\^:]", r"\\\g<0>", "/".join(parts)) for parts in globs]
    return wcmatch.glob.compile(texts, flags=_GLOB_RULES, limit=0).match


def _exclusions(pattern: str) -> list[re.Pattern[str]]:
    """As in Spin, `*` passes over `/` here. Unlike in Spin, a folder excludes what it holds."""
    first, *rest = str(PurePosixPath(pattern)).split("**/", 4)
    forms = [first]
    for part in rest:
        forms = [form + folders + part for form in forms for folders in ("", "*/")]
    return [re.compile(fnmatch.translate(form + end)) for form in forms for end in ("", "/*")]
