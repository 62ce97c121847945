"""Question answering over documents: find the best passages, and let a model read them.

wasmllm up --build
curl localhost:3000/ask -d 'How long can I keep a borrowed tool?'
"""

from collections.abc import Iterator
from pathlib import Path

from wasmllm_sdk import http, llm, sqlite
from wasmllm_sdk.collection import Collection, Entry, Match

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
        passages = Collection(database, "passages", model=EMBEDDER)
        update_index(database, passages)
        found = passages.search(question, limit=PASSAGES)
    return http.Response(answer(question, [x for x in found if x.similarity >= MIN_SIMILARITY]))


def update_index(database: sqlite.Connection, passages: Collection) -> None:
    """Index the documents that are new or changed, and forget those that are gone.

    Each is stored as soon as it is done, so a request that runs out of time leaves less to do.
    """
    database.execute("CREATE TABLE IF NOT EXISTS indexed (document PRIMARY KEY, version)")
    indexed = {row["document"]: row["version"] for row in database.execute("SELECT * FROM indexed")}
    files = {str(file.relative_to(DOCUMENTS)): file for file in DOCUMENTS.rglob("*.md")}
    for name in indexed.keys() - files.keys():
        passages.delete(where={"document": name})
        database.execute("DELETE FROM indexed WHERE document = ?", [name])
    for name, file in files.items():
        if (version := file.stat().st_mtime_ns) != indexed.get(name):
            text = file.read_text("utf-8", errors="replace").removeprefix("\ufeff")
            passages.replace(split(name, text), where={"document": name})
            database.execute("INSERT OR REPLACE INTO indexed VALUES (?, ?)", [name, version])


def split(name: str, text: str) -> Iterator[Entry]:
    for number, part in enumerate(text.split("\n\n")):
        if (paragraph := " ".join(part.split())) and not paragraph.startswith("#"):
            yield Entry(f"{name}#{number}", paragraph, {"document": name})


def answer(question: str, passages: list[Match]) -> Iterator[str]:
    if not passages:
        yield "The documents say nothing about that.\n"
        return
    context = "\n".join(passage.text for passage in passages)
    prompt = f"{context}\n\nAnswer in one sentence, from the text above: {question}"
    with llm.stream_chat(WRITER, prompt, max_tokens=80, temperature=0) as stream:
        yield from stream
    sources = dict.fromkeys(passage.metadata["document"] for passage in passages)
    yield f"\n\nSources: {', '.join(sources)}\n"
