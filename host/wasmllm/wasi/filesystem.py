"""wasi:filesystem over a read-only tree that holds exactly the mounted files.

A guest's path is only ever looked up in that tree. It never reaches the operating system, so no
`..`, link or odd name can lead anywhere else.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from wasmllm.errors import ConfigError
from wasmllm.sandbox import Err, Guest, Interface, Items, Pending, Stream
from wasmllm.wasi.clocks import datetime
from wasmllm.wasi.io import CHUNK_BYTES, InputStream, StreamFailure, stream_error

MAX_PATH_LENGTH = 4096
_ENTRY_BYTES = 200
_ERROR_CODES = {errno.ENOENT: "no-entry", errno.EACCES: "access", errno.EPERM: "not-permitted"}


@dataclass(frozen=True, eq=False)
class File:
    path: str
    source: str
    """Where the host keeps it, free of links when it was mounted."""


@dataclass(frozen=True, eq=False)
class Directory:
    path: str
    entries: dict[str, "Directory | File"] = field(default_factory=dict)


def mount(files: Mapping[str, Path]) -> Directory:
    """The tree in which each absolute guest path leads to its file on the host."""
    root = Directory("/")
    for path, source in sorted(files.items()):
        *folders, name = PurePosixPath(os.path.normpath("/" + path.lstrip("/"))).parts[1:] or ("",)
        parent: Directory | File = root
        for folder in folders:
            if isinstance(parent, Directory):
                parent = parent.entries.setdefault(folder, Directory(f"{parent.path}{folder}/"))
        if isinstance(parent, File) or not name or isinstance(parent.entries.get(name), Directory):
            raise ConfigError(
                f"cannot mount {source} at {path}: that makes one name both a file and a folder; "
                "give it another `destination`"
            )
        parent.entries[name] = File(f"{parent.path}{name}", os.path.realpath(source))
    return root


def _status(file: File) -> os.stat_result:
    """A link that has since taken the place of the file, or of a folder above it, is refused."""
    status = os.lstat(file.source)
    if not stat.S_ISREG(status.st_mode) or os.path.realpath(file.source) != file.source:
        raise Err("not-permitted")
    return status


def error_code(error: OSError) -> str:
    return _ERROR_CODES.get(error.errno or 0, "io")


def _kind(node: Directory | File) -> str:
    return "directory" if isinstance(node, Directory) else "regular-file"


class Descriptor:
    """Keeps no file open between calls, so guests cannot use up the host's file descriptors."""

    outlast_requests = True

    def __init__(self, guest: Guest, node: Directory | File) -> None:
        self._guest = guest
        self._node = node
        self._status = _status(node) if isinstance(node, File) else None

    def open_at(
        self, _: frozenset[str], path: str, how: frozenset[str], access: frozenset[str]
    ) -> "Descriptor":
        if how & {"create", "truncate"} or access & {"write", "mutate-directory"}:
            raise Err("read-only")
        return self.find(f"{path}/" if "directory" in how and path else path)

    def read(self, size: int, offset: int) -> tuple[bytes, bool]:
        file, opened = self._file()
        if offset >= opened.st_size:
            return b"", True
        descriptor = os.open(file.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not os.path.samestat(os.fstat(descriptor), opened):
                raise OSError(errno.ESTALE, "the file was replaced while it was open")
            data = os.pread(descriptor, min(size, CHUNK_BYTES), offset)
        finally:
            os.close(descriptor)
        return data, size > 0 and not data

    def read_via_stream(self, offset: int) -> InputStream:
        self._file()
        return _FileStream(self._guest, self, offset)

    def read_directory(self) -> "DirectoryEntries":
        if isinstance(self._node, File):
            raise Err("not-directory")
        return DirectoryEntries(iter(self._node.entries.items()))

    def readlink_at(self, path: str) -> NoReturn:
        self.find(path)
        raise Err("invalid")

    def advise(self, *_: object) -> None:
        """Advice may be ignored."""

    def sync(self) -> None:
        """Nothing was written."""

    sync_data = sync

    def get_flags(self) -> list[str]:
        return ["read"]

    def get_type(self) -> str:
        return _kind(self._node)

    def stat(self) -> dict[str, Any]:
        status = self._status
        return {
            "type": self.get_type(),
            "link_count": 1,
            "size": status.st_size if status else 0,
            "data_access_timestamp": status and datetime(status.st_atime_ns),
            "data_modification_timestamp": status and datetime(status.st_mtime_ns),
            "status_change_timestamp": status and datetime(status.st_ctime_ns),
        }

    def stat_at(self, _: frozenset[str], path: str) -> dict[str, object]:
        return self.find(path).stat()

    def is_same_object(self, other: "Descriptor") -> bool:
        return self._node is other._node

    def metadata_hash(self) -> dict[str, int]:
        version = self._status and (self._status.st_mtime_ns, self._status.st_size)
        digest = hashlib.blake2b(repr((self._node.path, version)).encode()).digest()
        return {"lower": int.from_bytes(digest[:8]), "upper": int.from_bytes(digest[8:16])}

    def metadata_hash_at(self, _: frozenset[str], path: str) -> dict[str, int]:
        return self.find(path).metadata_hash()

    def write(self, *_: object) -> NoReturn:
        raise Err("bad-descriptor")

    write_via_stream = append_via_stream = set_size = write

    def set_times(self, *_: object) -> NoReturn:
        raise Err("read-only")

    set_times_at = create_directory_at = remove_directory_at = unlink_file_at = set_times
    link_at = symlink_at = rename_at = set_times

    def _file(self) -> tuple[File, os.stat_result]:
        if isinstance(self._node, Directory) or self._status is None:
            raise Err("is-directory")
        return self._node, self._status

    def find(self, path: str) -> "Descriptor":
        if len(path) > MAX_PATH_LENGTH:
            raise Err("name-too-long")
        if path.startswith("/"):
            raise Err("not-permitted")
        if not path:
            raise Err("no-entry")
        trail = [self._node]
        for name in path.split("/"):
            here = trail[-1]
            if isinstance(here, File):
                raise Err("not-directory")
            if name == "..":
                trail.pop()
                if not trail:
                    raise Err("not-permitted")
            elif name in here.entries:
                trail.append(here.entries[name])
            elif name not in ("", "."):
                raise Err("no-entry")
        return type(self)(self._guest, trail[-1])


class _FileStream(InputStream):
    outlast_requests = True

    def __init__(self, guest: Guest, file: Descriptor, offset: int) -> None:
        super().__init__(guest)
        self._file: Descriptor | None = file
        self._offset = offset

    def take(self, size: int) -> bytes:
        try:
            data, ended = self._file.read(size, self._offset) if self._file else (b"", True)
        except OSError as error:
            self._file = None
            raise stream_error(StreamFailure(str(error.strerror), error_code(error))) from None
        if ended:
            raise stream_error()
        self._offset += len(data)
        return data


@dataclass(frozen=True)
class DirectoryEntries:
    _entries: Iterator[tuple[str, Directory | File]]

    def read_directory_entry(self) -> dict[str, str] | None:
        return next(({"type": _kind(node), "name": name} for name, node in self._entries), None)


@dataclass(frozen=True)
class Filesystem:
    guest: Guest
    root: Directory
    descriptor = Descriptor

    def get_directories(self) -> list[tuple[Descriptor, str]]:
        return [(self.descriptor(self.guest, self.root), "/")] if self.root.entries else []

    def filesystem_error_code(self, failure: StreamFailure) -> str | None:
        return failure.filesystem_code


class _Contents:
    """A file as a stream of WASI 0.3."""

    def __init__(self, file: Descriptor, offset: int) -> None:
        self.outcome: Err | None = None
        self._file, self._offset = file, offset
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def exhausted(self) -> bool:
        return self._has_ended

    def take(self, size: int) -> bytes:
        data = b""
        try:
            data, self._has_ended = self._file.read(size, self._offset)
        except (Err, OSError) as error:
            self.outcome = Err(error.value if isinstance(error, Err) else error_code(error))
            self._has_ended = True
        self._offset += len(data)
        return data

    def abandon(self) -> None:
        self._has_ended = True


class StreamingDescriptor(Descriptor):
    """That of WASI 0.3, where a stream comes with a future that says how it went."""

    def read_via_stream(self, offset: int) -> Any:
        contents = _Contents(self, offset)
        return contents, Pending(contents.exhausted, lambda: contents.outcome)

    def read_directory(self) -> Any:
        if isinstance(self._node, File):
            return Items(()), Pending(result=lambda: Err("not-directory"))
        charge = self._guest.charge(_ENTRY_BYTES * len(self._node.entries))
        return Items(
            [*iter(super().read_directory().read_directory_entry, None)], charge
        ), Pending()

    def write_via_stream(self, data: Stream, _offset: int = 0) -> Pending:  # type: ignore[override]
        data.source.abandon()
        return Pending(result=lambda: Err("bad-descriptor"))

    append_via_stream = write_via_stream  # type: ignore[assignment]


class StreamingFilesystem(Filesystem):
    descriptor = StreamingDescriptor


INTERFACES = (
    Interface("wasi:filesystem/preopens@0.3.0", StreamingFilesystem),
    Interface(
        "wasi:filesystem/types@0.3.0",
        None,
        {"descriptor": StreamingDescriptor},
        {OSError: error_code},
    ),
    Interface("wasi:filesystem/preopens@0.2.6", Filesystem),
    Interface(
        "wasi:filesystem/types@0.2.6",
        Filesystem,
        {"descriptor": Descriptor, "directory-entry-stream": DirectoryEntries},
        errors={OSError: error_code},
    ),
)
