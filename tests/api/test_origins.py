"""`--cors-origin`, as a real browser takes it."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.browser import chromium
from tests.support.serving import model_server
from tests.support.tiny_models import tiny_model
from wasmllm.api import Origins
from wasmllm.errors import ConfigError

ASK = """async ([url, headers]) => {
    const messages = [{role: "user", content: "Hello"}];
    const body = JSON.stringify({model: "chat", messages, max_tokens: 3, stream: true});
    try {
        const response = await fetch(`${url}/v1/chat/completions`, {method: "POST", headers, body});
        return [response.status, await response.text()];
    } catch (error) {
        return [null, error.name];
    }
}"""
AS_A_LIBRARY = {"authorization": "Bearer key", "content-type": "application/json", "x-more": "1"}


@contextmanager
def site(directory):
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.mark.parametrize("keys", ['tenants.default = { api_keys = ["key"], admin = true }', ""])
def test_a_page_of_an_allowed_origin_is_answered_and_no_other(tmp_path, browser, keys):
    models = {"chat": {"path": tiny_model(), "threads": 1}}
    with (
        site(tmp_path) as allowed,
        site(tmp_path) as other,
        model_server(tmp_path, models, keys, "--cors-origin", allowed) as server,
        browser.new_page() as page,
    ):
        page.goto(other)
        # With no headers of its own, a page's request is sent without asking for leave.
        for headers in (AS_A_LIBRARY, {}):
            assert page.evaluate(ASK, [server.url, headers]) == [None, "TypeError"]
        assert server.client.get("/status", headers=AS_A_LIBRARY).json()["models"] == []
        page.goto(allowed)
        status, text = page.evaluate(ASK, [server.url, AS_A_LIBRARY])
        assert (status, text.endswith("data: [DONE]\n\n")) == (200, True)
        assert page.evaluate(ASK, [server.url, {}])[0] == (401 if keys else 200)
        report = server.client.get("/status", headers={"origin": allowed})
        assert report.status_code == (401 if keys else 403)


@pytest.mark.parametrize(
    ("written", "sent", "is_allowed"),
    [
        ("HTTPS://App.Example.com:443/", b"https://app.example.com", True),
        ("http://[::1]:5173", b"http://[::1]:5173", True),
        ("tauri://localhost", b"tauri://localhost", True),
        ("*", b"null", True),
        ("https://example.com", b"http://example.com", False),
        ("https://example.com", b"https://example.com.test", False),
        ("http://localhost:443", b"http://localhost", False),
    ],
)
def test_an_origin_is_matched_whole(written, sent, is_allowed):
    assert Origins([written]).allows(sent) == is_allowed


@pytest.mark.parametrize(
    "written", ["", "null", "localhost:3000", "http://a/app", "http://*.a", "http://a,http://b"]
)
def test_what_no_browser_would_send_is_refused(written):
    with pytest.raises(ConfigError, match="is not an origin"):
        Origins([written])
