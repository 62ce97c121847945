import hashlib

import pytest

from tests.support.upstream import upstream
from wasmllm.apps import sources
from wasmllm.config.manifest_tables import Component, RemoteSource
from wasmllm.errors import ComponentError

CONTENT = b"\0asm and so on"
PAGES = {
    "/a.wasm": (200, {}, CONTENT),
    "/moved": (302, {"location": "/a.wasm"}, b""),
    "/other?key=secret": (200, {}, b"other"),
    "/cut": (200, {"content-length": 100}, CONTENT),
    "/large": (200, {}, bytes(2 << 20)),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with upstream(PAGES) as opened:
        yield opened


def locate(url):
    digest = f"sha256:{hashlib.sha256(CONTENT).hexdigest().upper()}"
    return sources.locate_source(None, Component(source=RemoteSource(url=url, digest=digest)))


def test_a_download_is_kept_and_checked_again(server):
    path = locate(f"{server.url}/moved")
    assert locate(f"{server.url}/moved").read_bytes() == CONTENT
    assert len(server.requests) == 2
    path.write_bytes(b"damaged")
    assert locate(f"{server.url}/moved").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/other?key=secret", "/other has the digest sha256:d9298a10"),
        ("/missing", "answered 404"),
        ("/cut", "cannot download"),
        ("/large", "over 1 MiB"),
    ],
)
def test_a_wrong_download_is_not_kept(server, tmp_path, monkeypatch, path, message):
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_MIB", 1)
    with pytest.raises(ComponentError, match=message):
        locate(server.url + path)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
