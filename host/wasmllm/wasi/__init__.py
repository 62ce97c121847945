"""WASI 0.2 for guests that answer HTTP requests.

Python's resources cannot mix with those of wasmtime's own WASI, and wasi:http uses wasi:io's, so
all of it is implemented here.
"""

from collections.abc import Mapping

from wasmllm.sandbox import Guest
from wasmllm.wasi import cli, clocks, filesystem, http, io, random

INTERFACES = (
    *io.INTERFACES,
    *clocks.INTERFACES,
    *random.INTERFACES,
    *cli.INTERFACES,
    *filesystem.INTERFACES,
    *http.INTERFACES,
)


def provide(
    guest: Guest, environment: Mapping[str, str], files: filesystem.Directory, network: http.Network
) -> None:
    guest.provide(io.Poll(guest))
    guest.provide(clocks.MonotonicClock(guest))
    guest.provide(clocks.WallClock())
    guest.provide(random.Random())
    guest.provide(cli.Cli(guest, environment))
    guest.provide(filesystem.Filesystem(guest, files))
    guest.provide(http.messages.Types(guest))
    guest.provide(http.Outbound(guest, network))
