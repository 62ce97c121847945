"""WAGI: a command answers a request as a CGI script would, with the variables that Spin sets."""

import re
from urllib.parse import unquote

from wasmllm.sandbox import Guest, Trap
from wasmllm.wasi.http.fields import Entry
from wasmllm.wasi.http.messages import RequestHead
from wasmllm.wasi.io import CHUNK_BYTES, OutputStream

_END_OF_HEAD = re.compile(rb"\n\r*\n")
_WITHHELD = ("authorization", "proxy")
"""The second would become HTTP_PROXY, which many libraries obey."""
_ROUTING = re.compile(
    r"spin-(full-url|matched-route|(raw-)?component-route|base-path|client-addr|path-match-.*)"
)


def arguments(argv: str, head: RequestHead) -> list[str]:
    path, _, query = head.path_with_query.partition("?")
    values = {"${SCRIPT_NAME}": path, "${ARGS}": query.replace("&", " ")}
    return re.sub(r"\$\{(SCRIPT_NAME|ARGS)\}", lambda found: values[found[0]], argv).split(" ")


def environment(head: RequestHead, length: int) -> dict[str, str]:
    headers = _headers(head)
    host, port = re.findall(r"(.*?)(?::(\d+))?$", head.authority)[0]
    address, rest = headers["spin-client-addr"].rpartition(":")[0], headers.pop("spin-path-info")
    variables = {
        ("X" + name.removeprefix("spin") if _ROUTING.fullmatch(name) else f"HTTP_{name}")
        .upper()
        .replace("-", "_"): value
        for name, value in headers.items()
    }
    return variables | {
        "AUTH_TYPE": "",
        "CONTENT_LENGTH": str(length),
        "CONTENT_TYPE": headers.get("content-type", ""),
        "GATEWAY_INTERFACE": "CGI/1.1",
        "HTTP_HOST": head.authority,
        "PATH_INFO": rest,
        "PATH_TRANSLATED": unquote(rest).replace("\0", "%00"),
        "QUERY_STRING": head.path_with_query.partition("?")[2],
        "REMOTE_ADDR": address.strip("[]"),
        "REMOTE_HOST": address.strip("[]"),
        "REMOTE_USER": "",
        "REQUEST_METHOD": head.method,
        "SCRIPT_NAME": headers["spin-matched-route"].removesuffix("/..."),
        "SERVER_NAME": host,
        "SERVER_PORT": port or "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "SERVER_SOFTWARE": "WAGI/1",
        "X_RAW_PATH_INFO": rest,
    }


def _headers(head: RequestHead) -> dict[str, str]:
    """`X_User` would become the same variable as `X-User`, which a proxy may have vouched for."""
    values: dict[str, list[str]] = {}
    for name, value in head.headers:
        if name not in _WITHHELD and "_" not in name:
            values.setdefault(name, []).append(value.decode(errors="replace"))
    return {name: ("; " if name == "cookie" else ", ").join(each) for name, each in values.items()}


class Output(OutputStream):
    """The command's stdout. It is held to the end, so that a failure still sets the status."""

    def __init__(self, guest: Guest) -> None:
        super().__init__(guest)
        self._written = bytearray()
        self._charge = guest.charge()

    def room(self) -> int:
        return CHUNK_BYTES

    def put(self, data: bytes) -> None:
        self._charge.resize(len(self._written) + len(data))
        self._written += data

    def response(self) -> tuple[int, list[Entry], memoryview]:
        end = _END_OF_HEAD.search(self._written, 0, self.guest.limits.headers_kib << 10)
        lines = bytes(self._written[: end.start()]).split(b"\n") if end else []
        entries = [
            (name.strip().decode("latin-1").lower(), value.strip())
            for name, colon, value in (line.partition(b":") for line in lines)
            if colon
        ]
        headers = dict(entries)
        if not end or not headers.keys() & {"content-type", "location", "status"}:
            raise Trap(
                "its output does not begin with a `content-type`, `location` or `status` header "
                "and an empty line, as the `wagi` executor needs"
            )
        status = headers.get("status", b"302" if "location" in headers else b"200").split(b" ")[0]
        code = int(status) if len(status) == 3 and status.isdigit() else 502
        others = [entry for entry in entries if entry[0] != "status"]
        return code, others, memoryview(self._written)[end.end() :]
