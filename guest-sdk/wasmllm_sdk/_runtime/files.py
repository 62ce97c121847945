"""Files that a guest carries in its memory: the standard library, its packages and its source.

The build's mounts are gone when a request comes. These keep their paths, so imports, tracebacks
and `importlib.resources` need to know nothing of it.
"""

import builtins
import errno
import io
import os
import stat
import sys
import tokenize
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

APP = "/0"
"""Where a build mounts the app's folder. Later, what the manifest mounts is at `/`."""
DEVICE = -1
"""Their `st_dev`, which no mounted file has."""
DRAFT = "/.wasmllm-draft.zip"
"""In a draft, the app's folder. The archive's comment is the name of the app's module."""

_NEVER_READ = (".pyc", ".pyi", ".so")


@dataclass(frozen=True, slots=True)
class File:
    size: int
    read: Callable[[], bytes]


class Files:
    """`/0/x` and `/x` are one file, so a path from `__file__` and a relative one both last."""

    def __init__(self) -> None:
        self.importing = True
        """Whether the app's top level is running, which sees all of the app's folder."""
        self._entries: dict[str, File | set[str]] = {}
        self._mounts = {path.split("/")[1] for path in sys.path if path.startswith("/")}
        self._open, self._stat, self._lstat = io.open, os.stat, os.lstat
        self._listdir, self._scandir = os.listdir, os.scandir

    def install(self) -> None:
        for module in (builtins, io, sys.modules["_io"]):
            vars(module)["open"] = self.open
        vars(tokenize)["_builtin_open"] = self.open
        vars(sys.modules["_io"])["open_code"] = partial(self.open, mode="rb")
        for module in (os, sys.modules["posix"]):
            vars(module).update(
                stat=partial(self._status, self._stat),
                lstat=partial(self._status, self._lstat),
                listdir=self.listdir,
                scandir=self.scandir,
            )

    def embed(self, path: str, only_python: bool = False, left_out: Collection[str] = ()) -> None:
        """Keep a file or a folder of the build's. `left_out` names entries of that very folder."""
        self._embed(path, stat.S_ISDIR(self._stat(path).st_mode), only_python, left_out)

    def add(self, path: str, entry: File | set[str]) -> None:
        self._entries.setdefault(path, entry)
        folder, _, name = path.rpartition("/")
        if folder:
            if folder not in self._entries:
                self.add(folder, set())
            names = self._entries[folder]
            assert isinstance(names, set)
            names.add(name)

    def remove(self, path: str) -> None:
        """A folder goes with its last file."""
        del self._entries[path]
        folder, _, name = path.rpartition("/")
        if isinstance(names := self._entries.get(folder), set):
            names.remove(name)
            if not names:
                self.remove(folder)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        found = self._locate(file) if set(mode) <= set("rbt") else file
        if isinstance(found, set):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file)
        if not isinstance(found, File):
            return self._open(found, mode, *args, **kwargs)
        content = io.BytesIO(found.read())
        content.name = os.fspath(file)
        if "b" in mode:
            return content
        names = ("encoding", "errors", "newline")
        given = dict(zip(names, args[1:], strict=False)) | kwargs
        return io.TextIOWrapper(content, *map(given.get, names))  # type: ignore[arg-type]

    def listdir(self, path: Any = ".") -> list[str]:
        found = self._locate(path)
        if isinstance(found, File):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
        if not isinstance(found, set):
            return self._listdir(found)
        if not self.importing and (mounted := _beneath_app(_absolute(path))):
            with suppress(OSError):
                found = found | set(self._listdir(mounted))
        return sorted(found)

    def scandir(self, path: Any = ".") -> Any:
        if self._locate(path) is path:
            return self._scandir(path)
        return _Listing(iter([_Entry(x, os.path.join(path, x)) for x in self.listdir(path)]))

    def _status(self, real: Callable[..., os.stat_result], path: Any, **kwargs: Any) -> Any:
        found = self._locate(path) if kwargs.get("dir_fd") is None else path
        if isinstance(found, File):
            mode, size = stat.S_IFREG | 0o444, found.size
        elif isinstance(found, set):
            mode, size = stat.S_IFDIR | 0o555, 0
        else:
            return real(found, **kwargs)
        times = {f"st_{kind}time_ns": 0 for kind in "amc"}
        return os.stat_result((mode, id(found), DEVICE, 1, 0, 0, size, 0, 0, 0), times)

    def _locate(self, path: Any) -> Any:
        """An entry, or else the path to ask the host for."""
        if not isinstance(path, str | os.PathLike) or path == "":
            return path
        name = _absolute(path)
        if self.importing and name.split("/")[1] not in self._mounts:
            name = (APP + name).rstrip("/")
            return self._entries.get(name, name)
        if name in self._entries:
            return self._entries[name]
        return path if self.importing else _beneath_app(name) or path

    def _embed(
        self, path: str, is_folder: bool, only_python: bool, left_out: Collection[str] = ()
    ) -> None:
        if is_folder:
            with self._scandir(path) as listing:
                entries = [x for x in listing if x.name not in (*left_out, "__pycache__")]
            for entry in entries:
                with suppress(OSError):  # Such as a link that leads out of the mount.
                    self._embed(entry.path, entry.is_dir(follow_symlinks=False), only_python)
            return
        is_wanted = path.endswith(".py") if only_python else not path.endswith(_NEVER_READ)
        if is_wanted and path not in self._entries:
            with self._open(path, "rb", buffering=0) as file:
                content = file.read()
            self.add(path, File(len(content), partial(zlib.decompress, zlib.compress(content, 1))))


def _absolute(path: Any) -> str:
    return "/" + os.path.abspath(os.fsdecode(path)).lstrip("/")


def _beneath_app(name: str) -> str | None:
    return name.removeprefix(APP) or "/" if f"{name}/".startswith(f"{APP}/") else None


@dataclass(frozen=True)
class _Entry:
    """As `os.DirEntry`, of which Python cannot make one."""

    name: str
    path: str

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink


@dataclass(frozen=True)
class _Listing:
    _entries: Iterator[_Entry]

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """Nothing is open."""

    __exit__ = close
