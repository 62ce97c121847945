"""`wasmllm new` in each language, `wasmllm up`, and the page in a real browser."""

import json
import queue
import re
import shutil
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.apps import wasmllm
from tests.support.hub import SMOL, snapshot
from tests.support.mock_server import mock_server, stream
from tests.support.remote import DONE, USAGE, delta
from tests.support.server import serve, start
from tests.support.typescript import typescript_guest

STORY = "Write a very long story about a lighthouse, in ten chapters."


@pytest.fixture(scope="module", params=["python", "typescript"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "my café"
    assert wasmllm("new", folder, "--language", request.param).returncode == 0
    if request.param == "typescript":  # The same app, built once for all tests.
        shutil.copy(typescript_guest(), folder / "app.wasm")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    # A smaller model, which the other tests have downloaded already, and soon filled.
    config = folder / "wasmllm.toml"
    path = f"path = {json.dumps(str(snapshot(SMOL)))}\nmax_input_tokens = 2000"
    config.write_text(re.sub(r"(?m)^hub = .*", lambda _: path, config.read_text()))
    flags = () if (folder / "app.wasm").exists() else ("--build",)
    with start("up", *flags, cwd=folder) as opened:
        yield opened


@pytest.fixture
def page(server, tab):
    tab.goto(server.url)
    return tab


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def letters(text):
    """What Markdown leaves as it is."""
    return re.sub(r"[^a-zA-Z]", "", text)


@contextmanager
def answered_by(script, folder, tab):
    """Opens the page of an app whose model says what the script does."""
    with mock_server(script) as model:
        config = folder / "remote.toml"
        config.write_text(f'[models.llama2-chat.remote]\nurl = "{model.url}"\napi_type = "open_ai"')
        with serve(folder, "--runtime-config-file", config) as server:
            tab.goto(server.url)
            yield


@pytest.mark.usefixtures("server")  # It builds the app.
def test_each_word_appears_before_the_model_says_the_next(folder, tab):
    words, said = ["The", " sea", " is", " wide", " and", " deep."], queue.SimpleQueue()
    with answered_by(stream(source=iter(said.get, None)), folder, tab):
        reply = send(tab, "Describe the sea.")
        for count, word in enumerate(words, 1):
            said.put(delta(content=word))
            expect(reply.locator(".text")).to_have_text("".join(words[:count]))
        for event in (delta("stop"), USAGE, DONE, None):
            said.put(event)
        expect(reply.locator(".note")).to_contain_text("tokens")


def test_the_conversation_is_kept(page):
    reply = send(page, "Describe the sea in two sentences.")
    expect(reply.locator(".note")).to_contain_text("tokens")
    assert (shown := letters(reply.locator(".text").text_content()))

    with page.expect_request("**/api/chat") as asked:
        send(page, "Thanks")
    first, answer, last = (each["content"] for each in asked.value.post_data_json["messages"])
    assert (first, letters(answer), last) == (
        "Describe the sea in two sentences.",
        shown,
        "Thanks",
    )


def test_an_answer_can_be_stopped_while_its_words_appear(page):
    reply = send(page, STORY)
    # One step inside the page, so that the answer cannot end between looking and clicking.
    page.wait_for_function(
        """() => document.querySelector(".assistant .text").textContent
            && (document.getElementById("stop").click(), true)"""
    )
    expect(reply.locator(".note")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_history_is_left_out_only_when_the_model_has_no_room_and_the_page_says_so(page):
    def note_after(pasted):
        turns = [{"question": pasted, "thought": "", "answer": "Noted.", "note": "2 tokens"}]
        stored = json.dumps(json.dumps({"turns": turns, "draft": ""}))
        page.evaluate(f"addEventListener('pagehide', () => sessionStorage['chat /'] = {stored})")
        page.evaluate(
            f"addEventListener('visibilitychange', () => sessionStorage['chat /'] = {stored})"
        )
        page.reload()
        expect(page.locator(".assistant")).to_have_count(1)
        note = send(page, "Just say OK.").locator(".note")
        expect(note).to_contain_text("tokens")
        return note.text_content()

    sentence = "The keeper climbed, slowly, up the stairs. "  # Seven words, ten tokens.
    assert "left out" not in note_after(sentence * 172)
    assert "the first 2 messages were left out" in note_after(sentence * 250)


def test_an_overlong_question_comes_back_with_plain_words_and_the_chat_goes_on(page):
    send(page, question := "word " * 19_999 + "word")
    expect(page.get_by_role("alert")).to_contain_text("more tokens than the model can read")
    assert "_" not in page.get_by_role("alert").text_content()
    expect(page.get_by_label("Message")).to_have_value(question)
    expect(send(page, "Hello").locator(".text")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_be_empty()


@pytest.mark.parametrize("body", ["", "[]", '{"messages": []}', '{"messages": [{"role": "user"}]}'])
def test_a_malformed_request_gets_400(server, body):
    assert server.client.post("/api/chat", content=body).status_code == 400


def test_a_worker_that_dies_is_not_blamed_on_the_connection(page, server):
    workers = psutil.Process(server.process.pid).children()
    page.expose_function("kill", lambda: [worker.kill() for worker in workers] and None)
    reply = send(page, STORY)
    page.wait_for_function(
        '() => document.querySelector(".assistant .text").textContent && (kill(), true)'
    )
    expect(reply.locator(".note")).to_have_text(
        "The model failed before it had finished. Try again."
    )
    expect(reply.locator(".text")).not_to_be_empty()


@pytest.mark.usefixtures("server")
def test_a_models_thought_is_folded_away(folder, tab):
    said = [
        delta(reasoning_content="Two and "),
        delta(reasoning_content="two."),
        delta(content="4"),
    ]
    with answered_by(stream(*said, delta("stop"), USAGE, DONE), folder, tab):
        reply = send(tab, "2 + 2?")
        expect(reply.locator(".note")).to_contain_text("tokens")
    expect(reply.locator(".text")).to_have_text("4")
    expect(reply.get_by_text("Two and two.")).to_be_hidden()
    reply.get_by_text("Thought").click()
    expect(reply.get_by_text("Two and two.")).to_be_visible()
