"""sqlite-vec for Python's own sqlite3, which is often built without a way to load an extension."""

import _sqlite3
import ctypes
import sqlite3
import sys
import threading
from collections.abc import Callable

import sqlite_vec

_opening = threading.Lock()


def with_sqlite_vec(connect: Callable[[], sqlite3.Connection]) -> sqlite3.Connection:
    """On a Python that has neither way, the connection works, but for `vec0` and its functions."""
    if hasattr(sqlite3.Connection, "enable_load_extension"):
        connection = connect()
        connection.enable_load_extension(True)
        sqlite_vec.load(connection)
        connection.enable_load_extension(False)
        return connection
    try:
        # The library under the module can be told to add an extension to each new connection.
        library = ctypes.CDLL(getattr(_sqlite3, "__file__", None))
        add, remove = library.sqlite3_auto_extension, library.sqlite3_cancel_auto_extension
        suffix = "dylib" if sys.platform == "darwin" else "so"
        extension = ctypes.CDLL(f"{sqlite_vec.loadable_path()}.{suffix}").sqlite3_vec_init
    except (OSError, AttributeError):
        return connect()
    with _opening:
        add(extension)
        try:
            return connect()
        finally:
            remove(extension)
