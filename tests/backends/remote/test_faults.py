"""Servers that misbehave, as a real guest sees them."""

import json
import os
import socket
from contextlib import ExitStack

import pytest

from tests.support.mock_server import mock_server, reply, stall, stream
from tests.support.serving import run_guest

TOKEN = "sk-very-secret-token"
PIECE = {"choices": [{"delta": {"content": "Hel"}}]}
ECHO = {"error": {"message": f"no luck with {TOKEN}"}}
HUGE = b"x" * (2 << 20)
PAGE = f"<html><body>Bad gateway for {TOKEN}</body></html>".encode()

# What the server does; the guest's error, words in it, and the text before it; requests made.
EITHER = {
    "401": (
        reply({"error": f"bad key {TOKEN[:9]}***"}, 401),
        "LlmError",
        "check `auth_token`",
        "",
        1,
    ),
    "429": (reply(ECHO, 429, retry_after=0.01), "QuotaError", "HTTP 429", "", 3),
    "429-long": (reply(ECHO, 429, retry_after=300), "QuotaError", "[300.0]", "", 1),
    "500": (reply(ECHO, 500), "LlmError", 'HTTP 500: "no luck with [hidden]"', "", 3),
    "503": (reply(b"", 503), "OverloadedError", "HTTP 503", "", 3),
    "page": (reply(PAGE, 502, "text/html"), "LlmError", "answered HTTP 502; try", "", 3),
    "page-200": (reply(PAGE, 200, "text/html"), "LlmError", "a web page", "", 1),
    "wrong-json": (reply({"hello": TOKEN}), "LlmError", "check `url` and `api_type`", "", 1),
    "error-200": (reply(ECHO), "LlmError", "reported an error", "", 1),
    "redirect": (reply(b"", 307, location="/elsewhere"), "LlmError", "HTTP 307", "", 1),
    "silent": (stall, "TimedOutError", "sent nothing for 4 s", "", 1),
    "oversized": (reply(HUGE), "LlmError", "more than 1 MiB", "", 1),
}
STREAMED = {
    "stalled": (stream(PIECE, then="stall"), "TimedOutError", "sent nothing", "Hel", 1),
    "cut": (stream(PIECE, then="cut"), "LlmError", "broke off", "Hel", 1),
    "ended-early": (stream(PIECE), "LlmError", "broke off", "Hel", 1),
    "cut-before-text": (stream(then="cut"), "LlmError", "broke off", "", 3),
    "error-event": (stream(PIECE, ECHO), "LlmError", "no luck with [hidden]", "Hel", 1),
    "endless-line": (stream(PIECE, b"data: ", HUGE), "LlmError", "more than 1 MiB", "Hel", 1),
    "filtered": (
        stream(PIECE, {"choices": [{"finish_reason": "content_filter"}]}),
        *("LlmError", "content_filter", "Hel", 1),
    ),
}
CASES = {
    **{f"default-{name}": case for name, case in EITHER.items()},
    **{f"open_ai-{name}": case for name, case in (EITHER | STREAMED).items()},
}
GUEST = """
import json
streams, seen = {name: llm.stream(name, "a private prompt") for name in llm.models()}, {}
for name, stream in streams.items():
    text = ""
    try:
        for piece in stream:
            text += piece
    except llm.LlmError as error:
        seen[name] = type(error).__name__, f"{error} [{error.retry_after}]", text
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def ordeal(tmp_path_factory):
    with ExitStack() as stack:
        mocks = {name: stack.enter_context(mock_server(case[0])) for name, case in CASES.items()}
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        urls = {name: mock.url for name, mock in mocks.items()}
        urls["default-deaf"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        config = tmp_path_factory.mktemp("faults") / "runtime-config.toml"
        config.write_text(
            "".join(
                f'[models.{name}.remote]\nurl = "{url}"\napi_type = "{name.partition("-")[0]}"\n'
                'auth_token_env = "REMOTE_TOKEN"\nmax_reply_mib = 1\n'
                f"timeout_seconds = {4 if name.endswith(('silent', 'stalled')) else 120}\n"
                for name, url in urls.items()
            )
        )
        result = run_guest(GUEST, config, *urls, env={**os.environ, "REMOTE_TOKEN": TOKEN})
    return json.loads(result.stdout), mocks, result


@pytest.mark.parametrize("name", CASES)
def test_the_guest_gets_a_clear_error_and_no_text_twice(ordeal, name):
    seen, mocks, _ = ordeal
    _, kind, words, text, attempts = CASES[name]
    assert (seen[name][0], seen[name][2], len(mocks[name].received)) == (kind, text, attempts)
    assert seen[name][1].startswith(f"the server of `{name}` ")
    assert words in seen[name][1]


def test_a_server_that_is_not_there(ordeal):
    assert "cannot be reached (Connection refused)" in ordeal[0]["default-deaf"][1]


def test_the_token_reaches_the_server_and_nobody_else(ordeal):
    _, mocks, result = ordeal
    assert mocks["default-500"].received[0].headers["authorization"] == f"bearer {TOKEN}"
    assert mocks["open_ai-500"].received[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert "HTTP 401" in result.stderr
    assert TOKEN[:9] not in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert "private prompt" not in result.stderr
    assert "127.0.0.1" not in result.stdout
