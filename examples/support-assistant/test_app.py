"""Run with `pytest`. It needs no host and no model."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import app
import pytest

from wasmllm_sdk import http
from wasmllm_sdk.testing import FakeLlm, FakeSqlite


@pytest.fixture(autouse=True)
def _host(monkeypatch):
    monkeypatch.setattr(app, "FILES", Path(__file__).parent)
    with FakeLlm(lambda request: f"I read {len(request.messages)} messages."), FakeSqlite():
        yield


def ask(chat, question):
    return app.handle(http.Request("POST", f"/chats/{chat}", body=question)).text()


def test_an_answer_names_its_sources_once_the_nightly_job_has_run():
    question = "Standard shipping costs how many euros?"
    assert ask("a", question).endswith("event: sources\ndata: []\n\n")
    app.nightly(datetime.now(UTC))
    assert "shipping.md#1" in ask("a", question)


def test_text_right_under_a_heading_is_kept(tmp_path):
    (article := tmp_path / "gifts.md").write_text("# Gifts\n\n## Cards\nThey never\nexpire.\n")
    assert [entry.text for entry in app.split(article)] == ["They never expire."]


def test_each_chat_is_remembered_for_a_month():
    for chat in "aab":
        ask(chat, "Hello")
    assert [turn["answer"] for turn in app.history("a")] == [
        "I read 2 messages.",
        "I read 4 messages.",
    ]
    app.nightly(datetime.now(UTC) + timedelta(days=29))
    assert len(app.history("b")) == 1
    app.nightly(datetime.now(UTC) + timedelta(days=31))
    assert app.history("b") == []
