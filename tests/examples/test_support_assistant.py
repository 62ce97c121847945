"""The support assistant on real models, and its nightly job under searches and `kill -9`."""

import shutil
import sqlite3
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from httpx_sse import connect_sse

from tests.support.guests import ROOT, built
from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.mock_server import mock_server, reply
from tests.support.python_apps import write_model
from tests.support.scripts import write_config
from tests.support.server import eventually, serve

EXAMPLE = ROOT / "examples/support-assistant"
PASSAGES = 400


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns(".spin", "*.wasm"))
    (tmp_path / "app/app.wasm").symlink_to(built("examples/support-assistant/app.py"))
    return tmp_path / "app"


def test_it_passes_its_own_tests():
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_app.py"]
    subprocess.run(command, cwd=EXAMPLE, check=True)


def test_it_answers_from_articles_and_orders_and_remembers(folder):
    def ask(question):
        with connect_sse(server.client, "POST", "/chats/first", content=question) as stream:
            *words, sources = stream.iter_sse()
        assert len(words) > 1
        return "".join(word.data for word in words), sources.json()[0]

    models = {"llama2-chat": snapshot(SMOL), "all-minilm-l6-v2": snapshot(MINILM)}
    with serve(folder, "--runtime-config-file", write_config(folder, models)) as server:
        assert server.client.post("/ingest").json() == {"passages": 5}
        assert server.client.get("/search?q=money+back").json()[0]["id"] == "returns.md#2"
        first, source = ask("How long do I have to return an item?")
        assert ("30" in first, source["id"]) == (True, "returns.md#1")
        second, source = ask("Where is my order 1002?")
        assert source == {"id": "orders", "text": "Order 1002 is shipped, and due on Friday."}
        assert [x["answer"] for x in server.client.get("/chats/first").json()] == [first, second]


def test_the_job_reindexes_under_searches_and_a_kill_leaves_the_index_whole(folder):
    def embed(handler):
        texts = handler.received.body["input"]
        embedded.extend(text.split()[0] for text in texts if " passage " in text)
        seeds = (zlib.crc32(text.encode()) for text in texts)
        vectors = [[(seed >> bit & 1) - 0.5 for bit in range(32)] for seed in seeds]
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        reply({"data": data, "usage": {"prompt_tokens": 1}})(handler)

    def publish(edition):
        text = "\n\n".join(f"{edition} passage {number}" for number in range(PASSAGES))
        published.append(edition)
        (folder / "next").write_text(text)
        (folder / "next").replace(folder / "articles/all.md")

    def editions_found():
        response = server.client.get("/search?q=passage")
        assert response.status_code == 200
        return {match["text"].split()[0] for match in response.json()}

    def search():
        while not done.wait(0.02):
            assert editions_found() in ({"first"}, {"second"})

    def is_writing():
        with closing(sqlite3.connect(database, timeout=0)) as connection:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True
        return False

    def texts():
        with closing(sqlite3.connect(database)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            rows = connection.execute("SELECT text FROM collection_passages_entries")
            return sorted(text.split()[0] for (text,) in rows)

    def is_half_written():
        """Leaves the host frozen if so. If it is too late for one edition, it tries the next."""
        if is_writing():
            host.suspend()
            time.sleep(0.5)  # For the statement under way, which may be the commit.
            if is_writing() and texts()[0] != published[-1] == embedded[-1]:
                return True
            host.resume()
        elif texts()[0] == published[-1]:
            publish(f"edition{len(published)}")
        return False

    manifest, database = folder / "spin.toml", folder / ".spin/sqlite_db.db"
    nightly, done = manifest.read_text(), threading.Event()
    published, embedded = [], []
    manifest.write_text(nightly.replace("0 30 3 * * *", "* * * * * *"))
    for article in folder.glob("articles/*"):
        article.unlink()
    publish("first")
    with mock_server(embed) as model:
        write_model(folder, model)
        with serve(folder) as server, ThreadPoolExecutor() as clients:
            server.logged(f"indexed {PASSAGES} passages")
            searching = clients.submit(search)
            try:
                publish("second")
                eventually(lambda: editions_found() == {"second"})
            finally:
                done.set()
            searching.result()
            host = psutil.Process(server.process.pid)
            eventually(is_half_written)
            last = texts()[0]
            host.kill()
        assert texts() == [last] * PASSAGES
        manifest.write_text(nightly)
        with serve(folder) as server:
            assert editions_found() == {last}
            server.client.post("/ingest")
            assert editions_found() == {published[-1]}
