"""What a guest's own SQL may do: all of SQLite and sqlite-vec that stays within its file."""

import importlib.util
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import apsw

from wasmllm.sql import parameters
from wasmllm.sql.connection import Connection, Pace, Table
from wasmllm.sql.limited import rewrite

_DENIED_FUNCTIONS = ("load_extension", "fts3_tokenizer")
"""Each can make SQLite run native code of the caller's choosing."""
_ALLOWED_PRAGMAS = frozenset(
    """
    application_id auto_vacuum case_sensitive_like collation_list data_version defer_foreign_keys
    encoding foreign_key_check foreign_key_list foreign_keys freelist_count function_list
    ignore_check_constraints incremental_vacuum index_info index_list index_xinfo integrity_check
    legacy_alter_table module_list optimize page_count query_only quick_check recursive_triggers
    secure_delete table_info table_list table_xinfo user_version wal_checkpoint
    """.split()  # noqa: SIM905
)
_HOSTS_PRAGMAS = frozenset(
    """
    busy_timeout cache_size journal_mode journal_size_limit locking_mode max_page_count mmap_size
    page_size synchronous temp_store wal_autocheckpoint
    """.split()  # noqa: SIM905
)
"""Apps set these out of habit. They can be read, and setting them does nothing."""
_SOUNDS = dict(zip(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "01230120022455012623010202", strict=True))


def _find_sqlite_vec() -> str:
    """Without importing the package, which would import numpy."""
    specification = importlib.util.find_spec("sqlite_vec")
    if specification is None or specification.origin is None:
        raise ModuleNotFoundError("the package sqlite-vec is missing; install wasmllm again")
    return str(Path(specification.origin).with_name("vec0"))


_SQLITE_VEC = _find_sqlite_vec()


class UntrustedConnection(Connection):
    """Only for a worker's process: SQL can crash sqlite-vec, and can outlast any interrupt."""

    def _configure(self, connection: apsw.Connection) -> None:
        extend(connection)
        super()._configure(connection)
        connection.limit(apsw.SQLITE_LIMIT_SQL_LENGTH, self._bounds.result_bytes)
        connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 4096)
        connection.limit(apsw.SQLITE_LIMIT_ATTACHED, 10)
        connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)
        connection.authorizer = _authorize

    def _run(
        self, connection: apsw.Connection, statement: str, values: Sequence[Any], pace: Pace
    ) -> Table:
        """Takes a few things that the first release did, and that apsw or its SQLite refuses."""
        if len(values) > connection.limit(apsw.SQLITE_LIMIT_VARIABLE_NUMBER):
            with parameters.as_calls(connection, statement, values) as fewer:
                return self._run(connection, *fewer, pace)
        try:
            try:
                return super()._run(connection, statement, values, pace)
            except apsw.SQLError as error:
                return super()._run(connection, rewrite(connection, statement, error), values, pace)
        except apsw.BindingsError:
            # Where all have names, values beyond the last are passed over.
            if "?" in statement or (wanted := parameters.count(statement)) >= len(values):
                raise
            return self._run(connection, statement, values[:wanted], pace)


def extend(connection: apsw.Connection) -> None:
    """Add what an app's schema may name, beyond apsw's build of SQLite."""
    connection.enable_load_extension(True)
    connection.load_extension(_SQLITE_VEC)
    connection.enable_load_extension(False)
    flags = apsw.SQLITE_INNOCUOUS
    connection.create_scalar_function("soundex", _soundex, 1, deterministic=True, flags=flags)


def _soundex(*values: object) -> str:
    """Spin's and Debian's builds have it. As there, any other character separates two sounds."""
    [value] = values
    text = value if isinstance(value, bytes) else b"" if value is None else str(value).encode()
    letters = itertools.dropwhile(lambda x: x not in _SOUNDS, text.partition(b"\0")[0].upper())
    if (first := next(letters, None)) is None:
        return "?000"
    # SQLite looks a byte up without its highest bit.
    sounds = (_SOUNDS.get(bytes([x & 0x7F]).upper()[0], "0") for x in letters)
    runs = (sound for sound, _ in itertools.groupby(itertools.chain(_SOUNDS[first], sounds)))
    heard = (sound for sound in itertools.islice(runs, 1, None) if sound != "0")
    return (chr(first) + "".join(itertools.islice(heard, 3))).ljust(4, "0")


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action == apsw.SQLITE_ATTACH:
        # VACUUM attaches a nameless temporary file. VACUUM INTO names one, and is denied here too.
        return apsw.SQLITE_OK if first == "" else apsw.SQLITE_DENY
    if action == apsw.SQLITE_FUNCTION and str(second).lower() in _DENIED_FUNCTIONS:
        return apsw.SQLITE_DENY
    if action == apsw.SQLITE_PRAGMA and (name := str(first).lower()) not in _ALLOWED_PRAGMAS:
        if name not in _HOSTS_PRAGMAS:
            return apsw.SQLITE_DENY
        return apsw.SQLITE_OK if second is None else apsw.SQLITE_IGNORE
    return apsw.SQLITE_OK
