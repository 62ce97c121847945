"""Vector search through a guest, beside sqlite-vec alone."""

import json
import random
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any

import apsw
import numpy as np
import sqlite_vec
from numpy.typing import NDArray

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import WASMLLM, built_guest, model, write_config
from benchmarks.inputs import PROSE

MANIFEST = """
spin_manifest_version = 2
application.name = "search"
trigger.http = [{ route = "/...", component = "main" }]
[component.main]
source = "search.wasm"
ai_models = ["embedder"]
sqlite_databases = ["default"]
"""
ROWS = {"small": 10_000, "large": 100_000}
DIMENSIONS, QUERIES = 384, 5
QUESTION = "When does the last train leave the harbour?"

Post = Callable[[str, bytes], Any]
Vectors = NDArray[np.float32]


def run(bench: Bench) -> Iterator[Result]:
    generator = np.random.default_rng(0)
    vectors = generator.standard_normal((ROWS["large"], DIMENSIONS), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    queries = generator.standard_normal((QUERIES, DIMENSIONS), np.float32)
    file = bench.scratch / ".spin/sqlite_db.db"
    with _serve(bench) as post, closing(apsw.Connection(str(file))) as peer:
        peer.enable_load_extension(True)
        peer.load_extension(sqlite_vec.loadable_path())
        for name, count in ROWS.items():
            post(f"/add/{name}", b"[]")
            _fill(peer, name, vectors[:count])

        def alone(query: bytes) -> object:
            statement = "SELECT rowid FROM collection_large_vectors WHERE vector MATCH ? AND k = 10"
            return peer.execute(statement, [query]).fetchall()

        def each_query(search: Callable[[bytes], object]) -> Callable[[], float]:
            return lambda: 1000 * seconds(lambda: [search(x.tobytes()) for x in queries]) / QUERIES

        ours = (each_query(partial(post, f"/nearest/{name}")) for name in ROWS)
        small, large, bare = bench.take_turns(*ours, each_query(alone))
        work = "The nearest 10 of 100,000 vectors of 384"
        yield Result(work, "ms", large, bare, "sqlite-vec alone", "none", at_most=200)
        yield Result("Ten times the vectors", "ms", large, small, "10,000", at_most=10)
        same = [
            post("/nearest/large", query.tobytes()) == np.argsort(-vectors @ query)[:10].tolist()
            for query in queries
        ]
        yield Result(
            "Answers that are numpy's exact ones", "%", [100 * np.mean(same)], at_least=100
        )

        def search(**options: object) -> float:
            call = json.dumps({"query": QUESTION, **options}).encode()
            return 1000 * seconds(lambda: post("/search/large", call))

        searches: dict[str, dict[str, object]] = {
            "by vector": {"mode": "vector"},
            "by vector and keyword": {},
            "by both, filtered to 1%": {"where": {"part": 7}},
        }
        for work, options in searches.items():
            [times] = bench.take_turns(partial(search, **options))
            yield Result(f"A collection of 100,000 texts, {work}", "ms", times)


def _fill(database: apsw.Connection, name: str, vectors: Vectors) -> None:
    """Straight into its tables: a model would take minutes, and searching would be the same."""
    words, chance = PROSE.split(), random.Random(0)
    entries = (
        (n, str(n), json.dumps({"part": n % 100}), " ".join(chance.choices(words, k=40)))
        for n in range(len(vectors))
    )
    with database:
        database.executemany(f"INSERT INTO collection_{name}_entries VALUES (?, ?, ?, ?)", entries)
        database.executemany(
            f"INSERT INTO collection_{name}_vectors (rowid, vector) VALUES (?, ?)",
            ((number, vector.tobytes()) for number, vector in enumerate(vectors)),
        )
    database.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)


@contextmanager
def _serve(bench: Bench) -> Iterator[Post]:
    built_guest(bench, "search")
    (bench.scratch / "spin.toml").write_text(MANIFEST)
    config = write_config(bench, {"embedder": model("MiniLM")})
    command = [*WASMLLM, "up", "--listen=127.0.0.1:0", f"--runtime-config-file={config}"]
    command += [f"--state-dir={bench.scratch / '.spin'}"]
    with subprocess.Popen(command, cwd=bench.scratch, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            found = (re.search(r"Serving http://([\d.:]+)", line) for line in process.stderr)
            if not (serving := next(filter(None, found), None)):
                raise RuntimeError("the host did not start")
            yield partial(_post, serving[1])
        finally:
            process.terminate()


def _post(address: str, path: str, body: bytes) -> Any:
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", path, body)
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        return json.load(response)
