"""Searches a collection: through its vectors' table in plain SQL, or as an app would."""

from wasmllm_sdk import http, sqlite
from wasmllm_sdk.collection import Collection, Entry


@http.handler
def handle(request: http.Request) -> http.Response:
    _, action, name = request.path.split("/")
    with sqlite.open() as database:
        if action == "nearest":
            query = f"SELECT rowid FROM collection_{name}_vectors WHERE vector MATCH ? AND k = 10"
            rows = database.execute(query, [b"".join(request.chunks())])
            return http.JsonResponse([row["rowid"] for row in rows])
        collection = Collection(database, name, model="embedder")
        if action == "add":
            collection.add(Entry(str(number), text) for number, text in enumerate(request.json()))
            return http.JsonResponse(collection.count())
        return http.JsonResponse([match.id for match in collection.search(**request.json())])
