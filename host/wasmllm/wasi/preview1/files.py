"""Preview 1's numbered descriptors: stdio, then the root of the mounted files."""

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass

from wasmllm.sandbox import Err, Guest, LimitExceeded, Memory
from wasmllm.wasi.cli import Cli
from wasmllm.wasi.filesystem import MAX_PATH_LENGTH, Descriptor, Filesystem
from wasmllm.wasi.io import CHUNK_BYTES, InputStream, OutputStream
from wasmllm.wasi.preview1.errors import errno

U32, U64 = struct.Struct("<I"), struct.Struct("<Q")
MAX_BUFFERS = 1024

_PAIR = struct.Struct("<II")
_FDSTAT = struct.Struct("<BxH4xQQ")
_FILESTAT = struct.Struct("<QQB7xQQQQQ")
_ENTRY = struct.Struct("<QQIB3x")
_FILE_TYPES = {"directory": 3, "regular-file": 4}
_OPEN_FLAGS = ("create", "directory", "exclusive", "truncate")
_ALL_RIGHTS, _READ_RIGHT, _WRITE_RIGHT = (1 << 30) - 1, 1 << 1, 1 << 6
_TIMES = ("data_access_timestamp", "data_modification_timestamp", "status_change_timestamp")


@dataclass
class _Opened:
    descriptor: Descriptor
    mounted_at: bytes | None = None
    position: int = 0


class Files:
    def __init__(self, guest: Guest, memory: Memory) -> None:
        self.guest, self.memory = guest, memory
        cli, roots = guest.host(Cli), guest.host(Filesystem).get_directories()
        opened = [cli.get_stdin(), cli.get_stdout(), cli.get_stderr()]
        opened += [_Opened(root, path.encode()) for root, path in roots]
        self.table: dict[int, InputStream | OutputStream | _Opened] = dict(enumerate(opened))
        self._numbers = itertools.count(len(opened))

    @errno
    def fd_close(self, number: int) -> None:
        self._any(number)
        del self.table[number]

    @errno
    def fd_renumber(self, number: int, to: int) -> None:
        self._any(number)
        self._any(to)
        self.table[to] = self.table.pop(number)

    @errno
    def fd_read(self, number: int, buffers: int, count: int, out: int) -> None:
        if isinstance(opened := self._any(number), InputStream):
            self._fill(buffers, count, out, lambda size, _: _read_stream(opened, size))
        else:
            file = self._file(number)
            file.position += self._read_at(file, buffers, count, file.position, out)

    @errno
    def fd_pread(self, number: int, buffers: int, count: int, offset: int, out: int) -> None:
        self._read_at(self._file(number, "invalid-seek"), buffers, count, offset, out)

    @errno
    def fd_write(self, number: int, buffers: int, count: int, out: int) -> None:
        if not isinstance(stream := self._any(number), OutputStream):
            raise Err("bad-descriptor")
        written = 0
        for pointer, size in self._buffers(buffers, count):
            for start in range(0, size, CHUNK_BYTES):
                self.guest.pace()
                data = self.memory.read(pointer + start, min(CHUNK_BYTES, size - start))
                stream.blocking_write_and_flush(data)
            written += size
        self.memory.pack(U32, out, written)

    @errno
    def fd_seek(self, number: int, offset: int, whence: int, out: int) -> None:
        file = self._file(number, "invalid-seek")
        origins = 0, file.position, file.descriptor.stat()["size"]
        if whence >= len(origins) or not 0 <= (position := origins[whence] + offset) < 1 << 63:
            raise Err("invalid")
        file.position = position
        self.memory.pack(U64, out, position)

    def fd_tell(self, number: int, out: int) -> int:
        return self.fd_seek(number, 0, 1, out)

    @errno
    def fd_fdstat_get(self, number: int, out: int) -> None:
        if isinstance(opened := self._any(number), _Opened):
            kind, rights = _FILE_TYPES[opened.descriptor.get_type()], _ALL_RIGHTS & ~_WRITE_RIGHT
        else:
            kind, rights = 0, _READ_RIGHT if isinstance(opened, InputStream) else _WRITE_RIGHT
        self.memory.pack(_FDSTAT, out, kind, 0, rights, _ALL_RIGHTS)

    @errno
    def fd_filestat_get(self, number: int, out: int) -> None:
        if isinstance(opened := self._any(number), _Opened):
            self._put_status(opened.descriptor, out)
        else:
            self.memory.write(out, bytes(_FILESTAT.size))

    @errno
    def fd_prestat_get(self, number: int, out: int) -> None:
        self.memory.pack(_PAIR, out, 0, len(self._mount_point(number)))

    @errno
    def fd_prestat_dir_name(self, number: int, path: int, size: int) -> None:
        if len(name := self._mount_point(number)) > size:
            raise Err("name-too-long")
        self.memory.write(path, name)

    @errno
    def fd_readdir(self, number: int, buffer: int, size: int, cookie: int, out: int) -> None:
        """A full buffer, with its last entry cut short, tells the guest to ask again."""
        self.memory.check(buffer, size)
        listed = iter(self._file(number).descriptor.read_directory().read_directory_entry, None)
        dots = ({"type": "directory", "name": name} for name in (".", ".."))
        records = bytearray()
        for following, entry in enumerate(itertools.chain(dots, listed), 1):
            if len(records) >= size:
                break
            if following > cookie:
                name = entry["name"].encode(errors="replace")
                records += _ENTRY.pack(following, following, len(name), _FILE_TYPES[entry["type"]])
                records += name
        self.memory.write(buffer, records[:size])
        self.memory.pack(U32, out, min(size, len(records)))

    @errno
    def path_open(
        self, number: int, _: int, path: int, size: int, how: int, rights: int, *rest: int
    ) -> None:
        flags = frozenset(name for bit, name in enumerate(_OPEN_FLAGS) if how >> bit & 1)
        access = frozenset(["write"] if rights & _WRITE_RIGHT else [])
        found = self._file(number).descriptor.open_at(flags, self._path(path, size), flags, access)
        if len(self.table) >= self.guest.limits.max_handles:
            raise LimitExceeded(
                f"it has {len(self.table)} files open; close some, or raise `limits.max_handles`"
            )
        self.table[opened := next(self._numbers)] = _Opened(found)
        self.memory.pack(U32, rest[-1], opened)

    @errno
    def path_filestat_get(self, number: int, _: int, path: int, size: int, out: int) -> None:
        self._put_status(self._file(number).descriptor.find(self._path(path, size)), out)

    @errno
    def path_readlink(self, number: int, path: int, size: int, *_: int) -> None:
        self._file(number).descriptor.readlink_at(self._path(path, size))

    @errno
    def fd_sync(self, number: int, *_: int) -> None:
        """Nothing is ever written, and no flag or advice changes a read."""
        self._any(number)

    fd_datasync = fd_advise = fd_fdstat_set_flags = fd_sync

    @errno
    def fd_pwrite(self, *_: int) -> None:
        raise Err("bad-descriptor")

    fd_allocate = fd_filestat_set_size = fd_pwrite

    @errno
    def fd_fdstat_set_rights(self, *_: int) -> None:
        raise Err("unsupported")

    @errno
    def path_link(self, *_: int) -> None:
        raise Err("read-only")

    path_create_directory = path_remove_directory = path_rename = path_symlink = path_link
    path_unlink_file = path_filestat_set_times = fd_filestat_set_times = path_link

    def _any(self, number: int) -> InputStream | OutputStream | _Opened:
        if number not in self.table:
            raise Err("bad-descriptor")
        return self.table[number]

    def _file(self, number: int, otherwise: str = "bad-descriptor") -> _Opened:
        if not isinstance(opened := self._any(number), _Opened):
            raise Err(otherwise)
        return opened

    def _mount_point(self, number: int) -> bytes:
        if (path := self._file(number).mounted_at) is None:
            raise Err("bad-descriptor")
        return path

    def _path(self, pointer: int, size: int) -> str:
        if size > 4 * MAX_PATH_LENGTH:
            raise Err("name-too-long")
        try:
            return self.memory.read(pointer, size).decode()
        except UnicodeDecodeError:
            raise Err("illegal-byte-sequence") from None

    def _buffers(self, pointer: int, count: int) -> list[tuple[int, int]]:
        if count > MAX_BUFFERS:
            raise Err("invalid")
        buffers = list(_PAIR.iter_unpack(self.memory.read(pointer, count * _PAIR.size)))
        for start, size in buffers:
            self.memory.check(start, size)
        if sum(size for _, size in buffers) >> 32:
            raise Err("invalid")
        return buffers

    def _read_at(self, file: _Opened, buffers: int, count: int, offset: int, out: int) -> int:
        read = file.descriptor.read
        return self._fill(buffers, count, out, lambda size, done: read(size, offset + done)[0])

    def _fill(self, buffers: int, count: int, out: int, read: Callable[[int, int], bytes]) -> int:
        """`read` takes a size and how much has been read, and gives nothing at the end."""
        done = 0
        for pointer, size in self._buffers(buffers, count):
            while size and (data := read(size, done)):
                self.guest.pace()
                self.memory.write(pointer, data)
                pointer, size, done = pointer + len(data), size - len(data), done + len(data)
        self.memory.pack(U32, out, done)
        return done

    def _put_status(self, descriptor: Descriptor, out: int) -> None:
        status, identity = descriptor.stat(), descriptor.metadata_hash()["lower"]
        times = (t["seconds"] * 10**9 + t["nanoseconds"] if (t := status[x]) else 0 for x in _TIMES)
        kind = _FILE_TYPES[status["type"]]
        self.memory.pack(_FILESTAT, out, 1, identity, kind, 1, status["size"], *times)


def _read_stream(stream: InputStream, size: int) -> bytes:
    try:
        return stream.blocking_read(size)
    except Err as error:
        if error.value != "closed":
            raise
        return b""
