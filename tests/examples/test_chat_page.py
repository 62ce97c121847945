"""`wasmllm new`, `wasmllm up --build`, and the page in a real browser."""

import itertools
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.apps import wasmllm
from tests.support.browser import chromium
from tests.support.hub import SMOL, snapshot
from tests.support.server import PATIENCE, start
from wasmllm_sdk import http

MARKUP = '<img src="x" onerror="window.ran = true"><b>bold</b> &amp;'
RECORD_ANSWER = """() => {
    window.seen = [];
    new MutationObserver(() => {
        const text = document.querySelector(".assistant:last-child .text")?.textContent;
        if (text && text !== seen.at(-1)) seen.push(text);
    }).observe(document.body, {childList: true, subtree: true});
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "my café"
    assert wasmllm("new", folder).returncode == 0
    # The one change: a smaller model, which the other tests have downloaded already.
    config = folder / "wasmllm.toml"
    path = f"path = {json.dumps(str(snapshot(SMOL)))}"
    config.write_text(re.sub(r"(?m)^hub = .*", lambda _: path, config.read_text()))
    with start("up", "--build", cwd=folder) as opened:
        yield opened


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(server, browser):
    expect.set_options(timeout=PATIENCE * 1000)
    with browser.new_page() as opened:
        faults = []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.set_default_timeout(PATIENCE * 1000)
        opened.goto(server.url)
        yield opened
        assert not faults


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_words_appear_one_after_another_and_the_conversation_is_kept(page):
    page.evaluate(RECORD_ANSWER)
    reply = send(page, "Describe the sea in two sentences.")
    expect(reply.locator(".note")).to_contain_text("tokens")
    seen = page.evaluate("seen")
    assert len(seen) >= 5
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(seen))

    with page.expect_request("**/api/chat") as asked:
        send(page, "Thanks")
    contents = [message["content"] for message in asked.value.post_data_json["messages"]]
    assert contents == ["Describe the sea in two sentences.", seen[-1], "Thanks"]


def test_the_page_shows_words_before_the_answer_has_ended(page):
    reply = send(page, "Write a very long story about a lighthouse, in ten chapters.")
    # One step inside the page, so that the answer cannot end between looking and clicking.
    page.wait_for_function(
        """() => document.querySelector(".assistant .text").textContent
            && (document.getElementById("stop").click(), true)"""
    )
    expect(reply.locator(".note")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_markup_stays_text(page):
    """No model can be relied on to write markup, so this answer is put in its place."""
    pieces = [{"text": MARKUP[:9]}, {"text": MARKUP[9:]}, {"usage": {"generated_token_count": 2}}]
    body = http.EventResponse(pieces).text()
    page.route("**/api/chat", lambda route: route.fulfill(body=body), times=1)
    expect(send(page, MARKUP).locator(".note")).to_contain_text("2 tokens")
    page.route("**/api/chat", lambda route: route.fulfill(status=500, body=MARKUP), times=1)
    expect(send(page, "again").locator(".error")).to_have_text(MARKUP)
    assert page.locator(".text").all_text_contents() == [MARKUP, MARKUP, "again", ""]
    assert page.locator("#messages img, #messages b").count() == 0


def test_a_refusal_is_shown_and_the_chat_goes_on(page):
    expect(send(page, "word " * 20_000).locator(".error")).to_contain_text("tokens")
    expect(send(page, "Hello").locator(".text")).not_to_be_empty()


@pytest.mark.parametrize("body", ["", "[]", '{"messages": []}', '{"messages": [{"role": "user"}]}'])
def test_a_malformed_request_gets_400(server, body):
    assert server.client.post("/api/chat", content=body).status_code == 400
