"""Re-indexing a collection in a real guest, while others search it and the host is killed."""

import itertools
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx

from tests.support.apps import STATE, app_guest, write_manifest
from tests.support.http_scripts import evaluate
from tests.support.server import eventually, serve
from tests.support.tiny_models import tiny_model

ENTRIES = 200


def reindex(call, edition, count):
    notes = call.collection.Collection(call.sqlite.open(), "notes", model="embedder")
    notes.replace(
        call.collection.Entry(f"{edition % 2} {n}", f"note {n} of {edition}", {"edition": edition})
        for n in range(count)
    )


def editions(call):
    """Of every entry, as each way of searching finds them."""
    notes = call.collection.Collection(call.sqlite.open(), "notes", model="embedder")
    found = (notes.search("note", limit=1000, mode=x) for x in ("vector", "keyword", "hybrid"))
    return [[match.metadata["edition"] for match in matches] for matches in found]


def whole_editions(server):
    found = evaluate(server, editions)
    assert all(each == [each[0]] * ENTRIES for each in found), found
    return {each[0] for each in found}


def test_a_search_sees_one_whole_edition_during_a_reindex_and_after_a_kill(tmp_path):
    def keep_reindexing():
        with suppress(httpx.TransportError):
            for edition in itertools.count(1):
                evaluate(server, reindex, edition, ENTRIES)
                acknowledged.append(edition)

    def kill_during_a_write(database):
        try:
            database.executescript("BEGIN IMMEDIATE; ROLLBACK")
        except sqlite3.OperationalError:
            server.process.kill()
            return True
        return reindexing.done()

    path = json.dumps(str(tiny_model("bert")))
    (tmp_path / "wasmllm.toml").write_text(f"models.embedder = {{ path = {path}, threads = 1 }}")
    grants = f'{STATE}ai_models = ["embedder"]'
    manifest = write_manifest(tmp_path / "spin.toml", grants, source=app_guest())
    acknowledged, seen = [], set()
    with serve(manifest) as server, ThreadPoolExecutor(1) as threads:
        evaluate(server, reindex, 0, ENTRIES)
        reindexing = threads.submit(keep_reindexing)
        try:
            while len(seen) < 3 and not reindexing.done():
                seen |= whole_editions(server)
            with closing(sqlite3.connect(tmp_path / ".spin/sqlite_db.db", timeout=0)) as database:
                eventually(lambda: kill_during_a_write(database))
        finally:
            server.process.kill()
        reindexing.result()
    with serve(manifest) as server:
        assert whole_editions(server) in ({acknowledged[-1]}, {acknowledged[-1] + 1})
        evaluate(server, reindex, 1000, ENTRIES)
        assert whole_editions(server) == {1000}
