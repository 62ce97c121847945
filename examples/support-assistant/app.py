"""A shop's support assistant. It cites its articles, looks up orders and remembers each chat.

wasmllm up --watch
curl -X POST localhost:3000/ingest
curl 'localhost:3000/search?q=refund'
curl -N localhost:3000/chats/first -d 'How long do I have to return an item?'
curl -N localhost:3000/chats/first -d 'Where is my order 1002?'
curl localhost:3000/chats/first

Anyone who knows a chat's name or an order's number can read it: put your own login in front.
"""

import csv
import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from wasmllm_sdk import cron, http, llm, sqlite
from wasmllm_sdk.collection import Collection, Entry, Match

WRITER = "llama2-chat"
EMBEDDER = "all-minilm-l6-v2"
FILES = Path("/")
INSTRUCTIONS = "You are a shop's support assistant. Answer in one sentence, from what you are told."
PASSAGES = 2
MIN_SIMILARITY = 0.3
MAX_QUESTION = 1000
REMEMBERED_TURNS = 4
CHATS_ARE_KEPT = timedelta(days=30)


@http.handler
def handle(request: http.Request) -> http.Response:
    match request.method, request.path.strip("/").split("/"):
        case "POST", ["ingest"]:
            return http.JsonResponse({"passages": ingest()})
        case "GET", ["search"]:
            return http.JsonResponse(search(checked(request.query.get("q", "")), limit=10))
        case "POST", ["chats", chat]:
            return http.EventResponse(answer(chat, checked(request.text())))
        case "GET", ["chats", chat]:
            return http.JsonResponse(history(chat))
    raise http.HttpError(404)


@cron.handler
def nightly(due: datetime) -> None:
    print(f"indexed {ingest()} passages")
    with open_chats() as database:
        database.execute("DELETE FROM turns WHERE time < ?", [(due - CHATS_ARE_KEPT).timestamp()])


def checked(question: str) -> str:
    if not 0 < len(question := question.strip()) <= MAX_QUESTION:
        raise http.HttpError(400, f"ask a question of up to {MAX_QUESTION} characters")
    return question


def ingest() -> int:
    """Only new text is embedded, and searches see the old index until all of the new is there."""
    entries = [entry for file in sorted(FILES.glob("articles/*.md")) for entry in split(file)]
    with sqlite.open() as database:
        Collection(database, "passages", model=EMBEDDER).replace(entries)
    return len(entries)


def split(file: Path) -> Iterator[Entry]:
    for number, part in enumerate(file.read_text("utf-8-sig", errors="replace").split("\n\n")):
        if paragraph := " ".join(re.sub(r"(?m)^#+ .*", "", part).split()):
            yield Entry(f"{file.name}#{number}", paragraph, {"article": file.name})


def search(question: str, limit: int) -> list[Match]:
    with sqlite.open() as database:
        return Collection(database, "passages", model=EMBEDDER).search(question, limit=limit)


def order_status(number: int) -> str:
    """Where the order with this number is now."""
    with (FILES / "orders.csv").open(encoding="utf-8-sig", newline="") as file:
        for order in csv.DictReader(file):
            if order["number"] == str(number):
                return f"Order {number} is {order['status']}."
    return f"There is no order {number}."


def answer(chat: str, question: str) -> Iterator[str | http.Event]:
    """The answer's words as they are written, then an event with its sources."""
    found = [x for x in search(question, PASSAGES) if x.similarity >= MIN_SIMILARITY]
    sources = [{"id": passage.id, "text": passage.text} for passage in found]
    # A small model cannot tell when to call a tool, so the app does. A large one can have "auto".
    if re.search(r"\b\d{4}\b", question):
        reply = llm.chat(
            WRITER,
            question,
            tools=[order_status],
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=60,
            temperature=0,
        )
        results = (llm.call_tool(call, [order_status]) for call in reply.tool_calls)
        sources = [*({"id": "orders", "text": result.content} for result in results), *sources]

    messages = [llm.system(INSTRUCTIONS)]
    for turn in history(chat)[-REMEMBERED_TURNS:]:
        messages += [llm.user(turn["question"]), llm.assistant(turn["answer"])]
    facts = "\n".join(source["text"] for source in sources) or "The articles say nothing of this."
    messages.append(llm.user(f"{facts}\n\nAnswer in one sentence, from the text above: {question}"))
    words = []
    with llm.stream_chat(WRITER, messages, max_tokens=80, temperature=0) as stream:
        for word in stream:
            words.append(word)
            yield word

    with open_chats() as database:
        turn = [chat, time.time(), question, "".join(words)]
        database.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", turn)
    yield http.Event(sources, name="sources")


def history(chat: str) -> list[dict[str, str]]:
    with open_chats() as database:
        return database.execute(
            "SELECT question, answer FROM turns WHERE chat = ? ORDER BY rowid", [chat]
        )


def open_chats() -> sqlite.Connection:
    database = sqlite.open()
    database.execute("CREATE TABLE IF NOT EXISTS turns (chat, time, question, answer)")
    database.execute("CREATE INDEX IF NOT EXISTS turns_by_chat ON turns (chat)")
    return database
