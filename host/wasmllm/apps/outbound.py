"""`allowed_outbound_hosts`: the servers that a component may send requests to."""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import httpx

from wasmllm.errors import ConfigError

_Addresses = ipaddress.IPv4Network | ipaddress.IPv6Network

_DEFAULT_PORTS = {
    "http": 80,
    "https": 443,
    "mqtt": 1883,
    "mysql": 3306,
    "postgres": 5432,
    "redis": 6379,
}
_ENTRY = re.compile(
    r"""(?P<scheme> \* | [a-z]+ ) ://
        (?P<host> [0-9a-f:.]+ / [0-9]{1,3} | \[ [0-9a-f:.]+ \] | [^:/@?\#\s]+ )
        (?: : (?P<port> \* | [0-9]{1,5} (?: \.\. [0-9]{1,5} )? )? )? /?""",
    re.VERBOSE,
)
_DOMAIN = re.compile(r"[a-z0-9_.-]+")
_SELF = ("self", "self.alt")
_LEFT_BLANK = ("", "http://", "https://")
"""What an entry becomes when its variable is empty, which is how an operator switches it off."""


@dataclass(frozen=True)
class _Rule:
    scheme: str
    host: str | _Addresses
    """A name, `*.` before a name, `*`, or addresses."""
    ports: range

    def allows(self, url: httpx.URL) -> bool:
        port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
        if self.scheme not in ("*", url.scheme) or port not in self.ports:
            return False
        # The very bytes that the connection is made to.
        host = url.raw_host.decode("ascii").lower()
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            if isinstance(self.host, str) and self.host.startswith("*"):
                return host.endswith(self.host[1:])
            return host == self.host
        return self.host == "*" if isinstance(self.host, str) else address in self.host


class AllowedHosts:
    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        """Each entry as it is written, for messages, and with its variables filled in."""
        self._rules: list[_Rule] = []
        self.notices: list[str] = []
        for written, entry in entries:
            if entry.strip() in _LEFT_BLANK and entry != written:
                continue
            rule = _parse(written, entry.strip().lower())
            if rule.scheme not in ("*", "http", "https"):
                self.notices.append(f"`{written}` is not honoured: only HTTP is served")
            else:
                self._rules.append(rule)

    @property
    def allows_self(self) -> bool:
        return any(rule.host in ("*", *_SELF) for rule in self._rules)

    def allows(self, url: httpx.URL) -> bool:
        return any(rule.host not in _SELF and rule.allows(url) for rule in self._rules)


def upgrade(allowed_http_hosts: Iterable[str]) -> Iterator[str]:
    """The older key's entries, which have no scheme or an idle one, in today's form."""
    for entry in allowed_http_hosts:
        host = "*:*" if entry == "insecure:allow-all" else re.sub("^https?://", "", entry.strip())
        yield from (f"http://{host}", f"https://{host}")


def _parse(written: str, entry: str) -> _Rule:
    def malformed(remedy: str) -> ConfigError:
        return ConfigError(f"`{written}` is not an outbound host; {remedy}")

    if not (parts := _ENTRY.fullmatch(entry)):
        raise malformed("write scheme://host[:port] with no path, as in https://example.com")
    if (host := _host(parts["host"])) is None:
        raise malformed("its host must be a name, `*.` before a name, `*`, an address or a network")
    port = parts["port"] or str(_DEFAULT_PORTS.get(parts["scheme"], ""))
    if not port:
        raise malformed("its scheme has no usual port, so give one, or `:*` for any")
    first, _, end = ("0..65536" if port == "*" else port).partition("..")
    ports = range(int(first), int(end or int(first) + 1))
    if not ports or ports.stop > 65536:
        raise malformed("a port is at most 65535, and the end of a range is left out")
    return _Rule(parts["scheme"], host, ports)


def _host(text: str) -> str | _Addresses | None:
    if text == "*":
        return text
    with suppress(ValueError):
        return ipaddress.ip_network(text.strip("[]"), strict=False)
    name = text.removeprefix("*.")
    try:
        encoded = httpx.URL(scheme="http", host=name).raw_host.decode("ascii")
    except (httpx.InvalidURL, UnicodeError):
        return None
    return text.removesuffix(name) + encoded if _DOMAIN.fullmatch(encoded) else None
