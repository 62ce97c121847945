"""WASI, but for outbound requests: streams, clocks, the log, the environment and mounted files."""

from wasmllm.capabilities import Capability, Grants
from wasmllm.sandbox import Guest, Memory
from wasmllm.wasi import candidates, cli, clocks, filesystem, http, io, preview1, random
from wasmllm.wasi.http import streaming


def prepare(guest: Guest, grants: Grants) -> None:
    guest.provide(io.Poll(guest))
    guest.provide(clocks.MonotonicClock(guest))
    guest.provide(clocks.WallClock())
    guest.provide(random.Random())
    guest.provide(random.ShortReads())
    console = guest.provide(cli.Cli(guest, grants.environment))
    guest.provide(cli.Stdout(console))
    guest.provide(cli.Stderr(console))
    guest.provide(filesystem.Filesystem(guest, grants.files))
    guest.provide(filesystem.StreamingFilesystem(guest, grants.files))
    guest.provide(http.messages.Types(guest))
    guest.provide(streaming.Messages(guest))
    guest.provide(candidates.October(guest))
    guest.provide(candidates.November())


def _prepare_preview_1(guest: Guest, _: Grants) -> None:
    """Only a bare core module lends the host its memory."""
    if memory := guest.hosts.get(Memory):
        guest.provide(preview1.Preview1(guest, memory))


_PARTS = (io, clocks, random, cli, filesystem, streaming, candidates)
_INTERFACES = [x for part in _PARTS for x in part.INTERFACES]
CAPABILITY = Capability([*_INTERFACES, http.TYPES], lambda _: prepare, outlasts_requests=True)
PREVIEW_1 = Capability([preview1.INTERFACE], lambda _: _prepare_preview_1, outlasts_requests=True)
