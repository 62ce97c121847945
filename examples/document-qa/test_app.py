"""Run with `pytest`. It needs no host and no model."""

import app
import pytest

from wasmllm_sdk import http
from wasmllm_sdk.testing import FakeLlm, FakeSqlite


@pytest.fixture
def documents(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "DOCUMENTS", tmp_path)
    # A model that repeats its prompt shows which passages it was given.
    with FakeLlm(lambda request: request.messages[-1].content[:60]), FakeSqlite():
        yield tmp_path


def ask(question):
    return app.handle(http.Request("POST", "/ask", body=question)).text()


def test_an_answer_comes_from_the_documents_as_they_are_now(documents):
    (documents / "fees.md").write_text("# Fees\n\nThe late fee is 2 euros.\n\nStudents join free.")
    assert ask("the late fee").startswith("The late fee is 2 euros.")
    assert ask("the late fee").endswith("Sources: fees.md\n")
    (documents / "fees.md").rename(documents / "prices.md")
    assert ask("the late fee").endswith("Sources: prices.md\n")
    assert ask("Mona Lisa") == "The documents say nothing about that.\n"


def test_one_passage_is_found_among_many(documents):
    for shelf in range(12):
        passages = (f"Box {shelf}x{box} holds screws." for box in range(1000))
        (documents / f"{shelf}.md").write_text("\n\n".join(passages))
    assert ask("box 7x512").startswith("Box 7x512 holds screws.")
