"""A Spin app that knows nothing of wasmllm. It needs Spin's toolchain first on the PATH:

python3 -m venv .venv && .venv/bin/pip install -r requirements.txt
PATH="$PWD/.venv/bin:$PATH" wasmllm up --build
curl localhost:3000/summary/rfc/rfc1149.txt
curl localhost:3000/search -d 'birds'
"""

import json
from pathlib import Path

from spin_sdk import http, key_value, llm, variables

# In this release `spin_sdk.sqlite` cannot be imported, but the bindings under it can.
from spin_sdk.wit.imports import fermyon_spin_sqlite as sqlite

WRITER = "llama2-chat"
EMBEDDER = "all-minilm-l6-v2"
PAGE_CHARACTERS = 2000


class IncomingHandler(http.IncomingHandler):
    def handle_request(self, request: http.Request) -> http.Response:
        with sqlite.Connection.open("default") as database:
            database.execute("CREATE TABLE IF NOT EXISTS pages (path PRIMARY KEY, vector)", [])
            if request.uri.startswith("/summary/"):
                return summary(database, request.uri.removeprefix("/summary"))
            if request.uri == "/search" and request.body:
                return search(database, request.body.decode(errors="replace"))
        return reply(404, {"error": "use /summary/<path> or POST /search"})


def summary(database: sqlite.Connection, path: str) -> http.Response:
    with key_value.open_default() as store:
        if (kept := store.get(path)) is not None:
            return reply(200, {"summary": kept.decode(), "cached": True})
        page = http.send(http.Request("GET", variables.get("site") + path, {}, None))
        if page.status != 200:
            return reply(502, {"error": f"the site answered {page.status}"})
        text = " ".join(page.body.decode(errors="replace").split())[:PAGE_CHARACTERS]
        prompt = Path("/prompt.txt").read_text().format(text=text)
        options = llm.InferencingParams(max_tokens=60, temperature=0.0)
        written = llm.infer_with_options(WRITER, prompt, options).text
        row = [sqlite.Value_Text(path), sqlite.Value_Text(json.dumps(embed(text)))]
        database.execute("INSERT OR REPLACE INTO pages VALUES (?, ?)", row)
        store.set(path, written.encode())
    return reply(200, {"summary": written, "cached": False})


def search(database: sqlite.Connection, query: str) -> http.Response:
    """The pages that have been summarised, the nearest first."""
    wanted, scores = embed(query), {}
    for row in database.execute("SELECT path, vector FROM pages", []).rows:
        path, vector = (cell.value for cell in row.values)
        scores[path] = sum(a * b for a, b in zip(wanted, json.loads(vector), strict=True))
    return reply(200, sorted(scores, key=scores.get, reverse=True))


def embed(text: str) -> list[float]:
    return llm.generate_embeddings(EMBEDDER, [text]).embeddings[0]


def reply(status: int, value: object) -> http.Response:
    return http.Response(status, {"content-type": "application/json"}, json.dumps(value).encode())
