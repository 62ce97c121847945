"""Two apps in one host, of which `greedy` takes all that it can and `bystander` asks for little."""

import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from wasmtime import wat2wasm

ENDLESS_SQL = b"WITH RECURSIVE n(x) AS (VALUES (1) UNION ALL SELECT x FROM n) SELECT sum(x) FROM n"
WORK = {
    "compute": ("/spin", b""),
    "call the host": ("/store", b""),
    "pass large values": ("/marshal", b""),
    "run SQL": ("/query", ENDLESS_SQL),
}
"""What a guest can do for ever, with the path and the body that make it."""


def write_apps(folder: Path, names: Sequence[str] = ("greedy", "bystander")) -> list[str]:
    """Gives the flags of `wasmllm up` for them. Each may use the model called `model`."""
    source = folder / "greedy.wasm"
    source.write_bytes(wat2wasm((Path(__file__).parent / "guests/greedy.wat").read_text("utf-8")))
    flags = []
    for name in names:
        (manifest := folder / name / "spin.toml").parent.mkdir(exist_ok=True)
        manifest.write_text(
            f'spin_manifest_version = 2\napplication.name = "{name}"\n'
            '[[trigger.http]]\nroute = "/..."\ncomponent = "main"\n'
            f'[component.main]\nsource = {json.dumps(str(source))}\nai_models = ["model"]\n'
            'key_value_stores = ["default"]\nsqlite_databases = ["default"]\n',
            "utf-8",
        )
        flags += ["-f", str(manifest)]
    return flags


@contextmanager
def requests(
    port: int, count: int, path: str, body: bytes = b"", app: str = "greedy"
) -> Iterator[list[socket.socket]]:
    """Keeps that many open, and hangs up on them afterwards."""
    head = f"POST {path} HTTP/1.1\r\nhost: {app}.localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    with ExitStack() as stack:
        clients = []
        for _ in range(count):
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", port))))
            clients[-1].sendall(head.encode() + body)
        yield clients
