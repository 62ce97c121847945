"""What a guest's code may count on, both under the fakes and in a real guest on the real host.

Each inner function runs where the fixture `run` sends it, so it sees nothing but its arguments.
"""

import json
from types import SimpleNamespace

import pytest

from tests.support.apps import STATE, app_guest, write_manifest
from tests.support.http_scripts import evaluate
from tests.support.mock_server import mock_server, stream
from tests.support.remote import DONE, called, delta
from tests.support.server import serve
from tests.support.tiny_models import tiny_model
from wasmllm_sdk import collection, key_value, llm, sqlite, variables
from wasmllm_sdk.testing import FakeKeyValue, FakeLlm, FakeSqlite, FakeVariables

MODELS = {"chat": "llama", "other": "llama", "embedder": "bert", "reranker": "bert-reranker"}
GRANTED = [*MODELS, "agent"]
INVALID = "InvalidInputError"

# What the model `agent` says: as a fake's reply, and as a remote server's stream.
ACTION = llm.Message("assistant", "One moment", [llm.ToolCall("c", "f", {"a": 1})], thought="Hm so")
STREAMED_ACTION = stream(
    *(delta(reasoning=text) for text in ("Hm", " so")),
    *(delta(content=text) for text in ("One", " moment")),
    *(called(0, '{"a":', "f", "c"), called(0, " 1}"), delta("tool_calls"), DONE),
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    lines = [
        f"models.{name} = {{ path = {json.dumps(str(tiny_model(recipe)))}, threads = 1 }}\n"
        for name, recipe in MODELS.items()
    ]
    grants = f'{STATE}ai_models = {json.dumps(GRANTED)}\nvariables.greeting = "héllo"'
    with mock_server(STREAMED_ACTION) as far:
        lines.append(f'models.agent.remote = {{ url = "{far.url}", api_type = "open_ai" }}')
        (folder / "wasmllm.toml").write_text("".join(lines))
        with serve(write_manifest(folder / "spin.toml", grants, source=app_guest())) as opened:
            yield opened


def failure(function, *arguments, **keywords):
    """As in the guest."""
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def on_fakes(function, *arguments):
    modules = {"key_value": key_value, "llm": llm, "sqlite": sqlite, "variables": variables}
    letters = "a b c d e f g h i j k l m n o p"
    model = FakeLlm(lambda request: ACTION if request.model == "agent" else letters, models=GRANTED)
    with model, FakeKeyValue(), FakeSqlite(), FakeVariables({"greeting": "héllo"}):
        return function(
            SimpleNamespace(failure=failure, collection=collection, **modules), *arguments
        )


@pytest.fixture(params=["fakes", "host"])
def run(request):
    if request.param == "fakes":
        return on_fakes
    server = request.getfixturevalue("server")
    return lambda function, *arguments: evaluate(server, function, *arguments)


def kinds(failures):
    return [each and each.partition(":")[0] for each in failures]


def test_a_store_keeps_bytes_and_lists_its_keys_in_order(run):
    def case(call):
        with call.key_value.open() as store:
            store.update({"k😀": "é", "k\uffff": b"", "kb": b"\0\xff", "ka": "gone"})
            store.set_json("kb", {"a": [None]})
            store.delete("ka")
            store.delete("ka")
        with call.key_value.open() as store:
            entries = [(key, store.get(key)) for key in store.keys() if key[0] == "k"]  # noqa: SIM118
            return entries, "ka" in store, store.get("ka"), store.get_json("ka", 7)

    entries = [("kb", b'{"a": [null]}'), ("k\uffff", b""), ("k😀", "é".encode())]
    assert run(case) == (entries, False, None, 7)


def test_a_counter_refuses_what_it_cannot_count(run):
    def case(call):
        with call.key_value.open() as store:
            store.set("text", "7")
            counts = [store.increment("n", -2), store.increment("n"), store.get("n")]
            store.increment("full", (1 << 63) - 1)
            failures = [call.failure(store.increment, key) for key in ("text", "full")]
            failures.append(call.failure(store.update, {"half": "a", "bad": 1}))
            counts += [store.increment("full", 0), "half" in store]
        return counts, [*failures, call.failure(store.get, "n")]

    counts, failures = run(case)
    assert counts == [-2, -1, b"\xff" * 8, (1 << 63) - 1, False]
    assert kinds(failures) == ["KeyValueError", "KeyValueError", "TypeError", "KeyValueError"]


@pytest.mark.parametrize(
    ("statement", "parameters", "row"),
    [
        ("SELECT ? a, ? b, ? c, ? d", [True, 0.5, "é\0", None], [1, 0.5, "é\0", None]),
        ("SELECT ? a, ? b", [-(1 << 63), b"\0\xff"], [-(1 << 63), b"\0\xff"]),
        ("SELECT :x a, $2 b, :x c", [1, 2], [1, 2, 1]),
        ("SELECT CAST(x'61ff' AS TEXT)", [], ["a\ufffd"]),
        ("PRAGMA foreign_keys", [], [1]),
        ("SELECT vec_distance_l2(?, '[3, 4]')", [bytes(8)], [5.0]),
    ],
)
def test_values_go_through_a_database(run, statement, parameters, row):
    def case(call, statement, parameters):
        with call.sqlite.open() as database:
            return [list(row.values()) for row in database.execute(statement, parameters)]

    assert run(case, statement, parameters) == [row]


@pytest.mark.parametrize(
    "statement",
    ["SELEC 1", "SELECT 1; SELECT 2", "SELECT ?", "SELECT '\0'", "ATTACH ':memory:' AS m"],
)
def test_a_bad_statement_is_refused(run, statement):
    def case(call, statement):
        with call.sqlite.open() as database:
            return [call.failure(database.execute, statement)]

    assert kinds(run(case, statement)) == ["SqliteError"]


def test_each_connection_has_its_own_transaction(run):
    def case(call):
        with call.sqlite.open() as writer:
            writer.execute("CREATE TABLE own (a)")
            writer.execute("CREATE TEMP TABLE mine (a)")
            with writer.transaction():
                writer.execute("INSERT INTO own VALUES (1), (2)")
                with call.sqlite.open() as reader:
                    seen = [reader.execute("SELECT a FROM own"), reader.last_insert_rowid]
                    seen.append(bool(call.failure(reader.execute, "SELECT a FROM mine")))
            seen += [writer.last_insert_rowid, writer.changes]
            writer.execute("BEGIN")
            writer.execute("DELETE FROM own")
        with call.sqlite.open() as reader:
            return [*seen, reader.execute("SELECT a FROM own")]

    assert run(case) == [[], 0, True, 2, 2, [{"a": 1}, {"a": 2}]]


def test_a_collection_filters_reranks_and_keeps_to_its_model(run):
    def case(call):
        texts = ["red fox", "blue bird", "red fish", "green frog"]
        with call.sqlite.open() as database:
            notes = call.collection.Collection(database, "notes", model="embedder")
            notes.add(call.collection.Entry(x, x, {"n": n}) for n, x in enumerate(texts))
            found = notes.search("red", where={"n": {"$lt": 3}}, reranker="reranker")
            ranked = call.llm.rerank("reranker", "red", texts[:3]).results
            [nearest] = notes.search("blue bird", limit=1, mode="vector")
            database.execute("UPDATE wasmllm_collections SET model = 'older'")
            refusal = call.failure(notes.search, "red")
        scores = {x.id: x.score for x in found}, {x.document: x.score for x in ranked}
        return *scores, nearest.id, refusal

    found, ranked, nearest, refusal = run(case)
    assert found == pytest.approx(ranked)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert (nearest, kinds([refusal])) == ("blue bird", ["CollectionError"])


def test_variables(run):
    def case(call):
        failures = [call.failure(call.variables.get, name) for name in ("other", "No Name", 1)]
        return call.variables.get("greeting"), failures

    value, failures = run(case)
    assert (value, kinds(failures)) == ("héllo", ["VariableError", "VariableError", "TypeError"])


def test_only_granted_models_answer(run):
    def case(call):
        llm = call.llm
        uses = (llm.infer, llm.chat, llm.tokenize, llm.generate_embeddings, llm.Context)
        return llm.models(), [call.failure(use, "secret", "Once") for use in uses]

    granted, failures = run(case)
    assert (granted, kinds(failures)) == (sorted(GRANTED), ["DeniedError"] * 5)


@pytest.mark.parametrize("count", [0, 3])
def test_a_completion_adds_up(run, count):
    def case(call, count):
        llm, options = call.llm, {"max_tokens": count, "temperature": 0, "logprobs": 2}
        whole = llm.infer("chat", "Once", **options)
        pieces = list(llm.stream("chat", "Once", **options))
        return (
            str(whole.finish_reason),
            [whole.usage.generated_token_count, len(whole.tokens)],
            [len(token.alternatives) for token in whole.logprobs],
            whole.usage.prompt_token_count == llm.count_tokens("chat", "Once"),
            all(pieces) and "".join(pieces) == whole.text == llm.detokenize("chat", whole.tokens),
        )

    assert run(case, count) == ("length", [count, count], [2] * count, True, True)


def test_a_stream_that_is_left_keeps_what_was_read(run):
    def case(call):
        with call.llm.stream("chat", "Once", temperature=0, max_tokens=400) as stream:
            first = next(stream)
            during = (stream.finish_reason, stream.usage)
        return during, stream.result().text == first, list(stream)

    assert run(case) == ((None, None), True, [])


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 1.5},
        {"min_p": -0.1},
        {"repeat_penalty": 0},
        {"presence_penalty": 101},
        {"frequency_penalty": -101},
        {"temperature": 1e7},
        {"timeout": 0},
        {"stop": [""]},
        {"banned_words": [""]},
        {"choices": []},
        {"thinking_budget": -1},
        {"max_tokens": -1},
    ],
    ids=str,
)
def test_an_option_that_makes_no_sense_is_refused(run, options):
    def case(call, options):
        llm = call.llm
        with llm.Context("chat", "Once") as context:
            failures = [call.failure(context.infer, **options)]
        return [*failures, call.failure(llm.infer, "chat", "Once", **options)]

    assert kinds(run(case, options)) == [INVALID] * 2


def test_a_chat_that_makes_no_sense_is_refused(run):
    def case(call):
        llm, schema = call.llm, {"type": "object"}
        good, bad = llm.Tool("a", "", schema), llm.Tool("a b", "", schema)
        return [
            call.failure(llm.chat, "chat", []),
            call.failure(llm.chat, "chat", "Hi", tools=[bad]),
            call.failure(llm.chat, "chat", "Hi", tools=[good, good]),
            call.failure(llm.chat, "chat", "Hi", continue_final_message=True),
            call.failure(llm.chat, "chat", "Hi", thinking="no"),
            call.failure(llm.chat, "chat", "Hi", template_arguments=["a"]),
        ]

    assert kinds(run(case)) == [INVALID] * 6


def test_tools_a_constraint_and_stop_strings_combine(run):
    def case(call):
        tools = [call.llm.Tool("a", "", {"type": "object"}, strict=True)]
        options = {"regex": "a", "stop": "z", "thinking": False, "max_tokens": 2}
        return call.failure(call.llm.chat, "chat", "Hi", tools=tools, **options)

    assert run(case) is None


def test_thought_text_and_calls_come_apart_in_pieces_and_whole(run):
    def case(call):
        llm, tools, told = call.llm, [call.llm.Tool("f")], {}
        with llm.stream_chat("agent", "Hi", tools=tools) as stream:
            for piece in stream.pieces():
                if isinstance(piece, llm.ToolCallPiece):
                    kind, text = (piece.index, piece.id, piece.name), piece.arguments
                else:
                    kind, text = type(piece).__name__, getattr(piece, "text", piece)
                told[kind] = told.get(kind, "") + text
            streamed = stream.result()
        whole = llm.chat("agent", [llm.user("Hi"), streamed.message, llm.user("So?")], tools=tools)
        results = [
            (each.thought, each.text, each.tool_calls[0].arguments) for each in (streamed, whole)
        ]
        usage = whole.usage
        return (
            [*told.items()],
            results,
            0 < usage.reasoning_token_count < usage.generated_token_count,
        )

    told = [("Thought", "Hm so"), ("str", "One moment"), ((0, "c", "f"), '{"a": 1}')]
    assert run(case) == (told, [("Hm so", "One moment", {"a": 1})] * 2, True)


def test_a_context_grows_forks_and_rolls_back(run):
    def case(call):
        llm = call.llm
        with llm.Context("chat", "Once") as context, context.fork() as fork:
            start, best = context.tokens, context.candidates(3)
            (after,) = llm.advance([(fork, best[0].id)], 2)
            generated = context.infer(max_tokens=2, temperature=0).tokens
            grown = context.tokens == start + generated
            context.truncate(len(start))
            ((score,),) = context.score_tokens([[best[0].id]])
            return [
                start == llm.tokenize("chat", "Once") == context.tokens,
                best == sorted(best, key=lambda token: -token.logprob),
                (len(best), len(after), fork.tokens) == (3, 2, [*start, best[0].id]),
                grown and generated[0] == best[0].id,
                abs(score - best[0].logprob) < 1e-3,
            ]

    assert run(case) == [True] * 5


def test_a_context_refuses_misuse_and_stays_as_it_was(run):
    def case(call):
        llm, failure = call.llm, call.failure
        empty, context = llm.Context("chat"), llm.Context("chat", "Once")
        before = context.tokens
        failures = [
            failure(empty.candidates),
            failure(empty.infer),
            failure(empty.score, ["a"]),
            failure(context.truncate, len(context) + 1),
            failure(context.score, [""]),
            failure(llm.advance, [(context, 65), (context, 66)]),
            failure(llm.advance, [(context, 65), (llm.Context("other", "Once"), 66)]),
            failure(llm.advance, [(context, 65), (empty, [])]),
        ]
        with context.stream(max_tokens=1):
            failures += [failure(context.append, "a"), failure(context.truncate, 1)]
            failures += [failure(context.infer), failure(llm.advance, [(context, 65)])]
            kept = context.tokens == before
        failures.append(failure(context.append, [llm.user(llm.Image(b"\x89PNG"))]))
        context.stream(max_tokens=1)  # Dropping a stream ends it too.
        return kept, [*failures, failure(context.append, "a")]

    kept, failures = run(case)
    assert (kept, kinds(failures)) == (True, [*[INVALID] * 12, "UnsupportedError", None])


def test_embeddings_and_rankings_have_an_entry_for_each_text(run):
    def case(call):
        llm, texts = call.llm, ["a red bus", "", "a red bus"]
        made = llm.generate_embeddings("embedder", texts)
        ranked = llm.rerank("reranker", "bus", texts).results
        return [
            [len(vector) for vector in made.embeddings] == [made.dimensions] * 3,
            made.embeddings[0] == made.embeddings[2] != made.embeddings[1],
            sorted((each.index, each.document) for each in ranked) == list(enumerate(texts)),
            ranked[0].score >= ranked[1].score >= ranked[2].score,
            llm.generate_embeddings("embedder", []).embeddings == [],
            llm.rerank("reranker", "bus", []).results == [],
        ]

    assert run(case) == [True] * 6
