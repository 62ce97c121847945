"""Question answering over documents: find the nearest passages, and let a model read them.

wasmllm up --build
curl localhost:3000/ask -d 'How long can I keep a borrowed tool?'
"""

import heapq
import math
from array import array
from collections.abc import Iterator
from pathlib import Path

from wasmllm_sdk import http, llm, sqlite

WRITER = "llama2-chat"
EMBEDDER = "all-minilm-l6-v2"
DOCUMENTS = Path("/documents")
PASSAGES = 2
MIN_SIMILARITY = 0.2


@http.handler
def handle(request: http.Request) -> http.Response:
    if not (question := request.text().strip()):
        raise http.HttpError(400, "send a question as the body of a POST")
    with sqlite.open() as database:
        update_index(database)
        passages = nearest(database, question)
    return http.Response(answer(question, passages))


def update_index(database: sqlite.Connection) -> None:
    """Embed the documents that are new or changed, and forget those that are gone."""
    database.execute("CREATE TABLE IF NOT EXISTS passages (document, version, text, vector)")
    files = {str(file.relative_to(DOCUMENTS)): file for file in DOCUMENTS.rglob("*.md")}
    current = {(name, file.stat().st_mtime_ns) for name, file in files.items()}
    rows = database.execute("SELECT DISTINCT document, version FROM passages")
    indexed = {(row["document"], row["version"]) for row in rows}
    for name, _ in indexed:
        if name not in files:
            database.execute("DELETE FROM passages WHERE document = ?", [name])
    for name, version in current - indexed:
        paragraphs = (" ".join(part.split()) for part in files[name].read_text().split("\n\n"))
        texts = [text for text in paragraphs if text and not text.startswith("#")]
        vectors = llm.generate_embeddings(EMBEDDER, texts).embeddings
        with database.transaction():
            database.execute("DELETE FROM passages WHERE document = ?", [name])
            for text, vector in zip(texts, vectors, strict=True):
                row = [name, version, text, array("f", vector).tobytes()]
                database.execute("INSERT INTO passages VALUES (?, ?, ?, ?)", row)


def nearest(database: sqlite.Connection, question: str) -> list[sqlite.Row]:
    [wanted] = llm.generate_embeddings(EMBEDDER, [question]).embeddings
    rows = database.execute("SELECT document, text, vector FROM passages")
    for row in rows:
        # The vectors have length 1, so this is their cosine.
        row["similarity"] = math.sumprod(wanted, array("f", row["vector"]))
    best = heapq.nlargest(PASSAGES, rows, key=lambda row: row["similarity"])
    return [row for row in best if row["similarity"] >= MIN_SIMILARITY]


def answer(question: str, passages: list[sqlite.Row]) -> Iterator[str]:
    if not passages:
        yield "The documents say nothing about that.\n"
        return
    context = "\n".join(row["text"] for row in passages)
    prompt = f"{context}\n\nAnswer in one sentence, from the text above: {question}"
    with llm.stream_chat(WRITER, prompt, max_tokens=80, temperature=0) as stream:
        yield from stream
    yield f"\n\nSources: {', '.join(dict.fromkeys(row['document'] for row in passages))}\n"
