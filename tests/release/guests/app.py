"""An app that keeps notes in each of its stores and databases."""

import model_calls

from wasmllm_sdk import http, key_value, sqlite, variables

LABELS = ("default", "named")


@http.handler
def handle(request):
    if request.path.endswith("/models"):
        return http.JsonResponse(model_calls.ask())
    if request.method == "POST":
        for label in LABELS:
            write(label, f"{variables.get('owner')}, {label}: {request.text()}")
    return http.JsonResponse({label: read(label) for label in LABELS})


def write(label, note):
    with key_value.open(label) as store:
        count = store.increment("count")
        store.set(f"note é {count}", note.encode() + b"\0\xff")
    with sqlite.open(label) as database, database.transaction():
        database.execute("CREATE TABLE IF NOT EXISTS notes (whole, real, text, blob, absent)")
        values = [count - (1 << 62), count / 4, note, b"\0\xff", None]
        database.execute("INSERT INTO notes VALUES (?, ?, ?, ?, ?)", values)


def read(label):
    with key_value.open(label) as store, sqlite.open(label) as database:
        entries = {key: store.get(key) for key in store.keys()}  # noqa: SIM118
        rows = [tuple(row.values()) for row in database.execute("SELECT * FROM notes")]
    return repr((entries, rows))
