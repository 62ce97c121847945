"""WASI, but for outbound requests: streams, clocks, the log, the environment and mounted files."""

from wasmllm.capabilities import Capability, Grants
from wasmllm.sandbox import Guest
from wasmllm.wasi import cli, clocks, filesystem, http, io, random


def _prepare(guest: Guest, grants: Grants) -> None:
    guest.provide(io.Poll(guest))
    guest.provide(clocks.MonotonicClock(guest))
    guest.provide(clocks.WallClock())
    guest.provide(random.Random())
    guest.provide(cli.Cli(guest, grants.environment))
    guest.provide(filesystem.Filesystem(guest, grants.files))
    guest.provide(http.messages.Types(guest))


_INTERFACES = [x for part in (io, clocks, random, cli, filesystem) for x in part.INTERFACES]
CAPABILITY = Capability([*_INTERFACES, http.TYPES], lambda _: _prepare)
