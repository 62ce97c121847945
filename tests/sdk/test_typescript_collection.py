"""The two SDKs' collections, as two components that share one database."""

import json

import pytest

from tests.support.apps import STATE, app_guest, write_manifest
from tests.support.http_scripts import evaluate
from tests.support.hub import MINILM, snapshot
from tests.support.server import serve
from tests.support.tiny_models import tiny_model
from tests.support.typescript import typescript_guest

ENTRIES = [
    ["refund", "Refunds take five days.", {"team": "billing", "year": 2024, "tags": ["a", "b"]}],
    ["card", "Your card is charged monthly.", {"team": "billing", "year": 2021.5, "open": True}],
    ["login", 'Error "E42" means a wrong password.', {"team": "accounts", "year": "unknown"}],
    ["café", "Le café ouvre à huit heures.", {"tags": ["b"], "more": {"deep": None}}],
    *([f"n{n}", f"Note number {n}.", {"n": n}] for n in range(70)),
]
SEARCHES = [
    ["When do I get my money back?", {}],
    ["money back", {"mode": "vector", "limit": 2, "where": {"team": "billing"}}],
    ['"E42" AND cafe\0(', {"mode": "keyword"}],
    [" ", {"mode": "keyword"}],
    ["card", {"reranker": "reranker", "limit": 3}],
    ["days", {"where": {"$or": [{"year": {"$gt": 2022}}, {"open": True}]}}],
    ["days", {"where": {"tags": {"$in": ["b"], "$nin": ["a"]}, "team": {"$ne": "billing"}}}],
    ["note", {"where": {"$and": [{"n": {"$gte": 3, "$lt": 6}}, {"n": {"$lte": 4}}]}}],
    ["card\u2019s refunds/number-7", {"mode": "keyword", "limit": 3}],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collections")
    paths = {"minilm": snapshot(MINILM), "other": tiny_model("bert")}
    paths["reranker"] = tiny_model("bert-reranker")
    lines = [f"models.{x} = {{ path = {json.dumps(str(paths[x]))}, threads = 1 }}" for x in paths]
    (folder / "wasmllm.toml").write_text("\n".join(lines))
    grants = f"{STATE}ai_models = {json.dumps([*paths])}\n"
    second = f"[component.typescript]\nsource = {json.dumps(str(typescript_guest()))}\n{grants}"
    second += '[[trigger.http]]\nroute = "/script"\ncomponent = "typescript"'
    with serve(write_manifest(folder / "spin.toml", grants + second, source=app_guest())) as opened:
        yield opened


def typescript(server, name, script):
    prelude = f"""const database = sqlite.open();
        const open = (model) => new collection.Collection(database, "{name}", {{model}});
        const [notes, searches] = [open("minilm"), {json.dumps(SEARCHES)}];
        const entries = {json.dumps(ENTRIES)}
            .map(([id, text, metadata]) => ({{id, text, metadata}}));
    """
    response = server.client.post("/script", content=prelude + script)
    assert response.status_code == 200, server.log()[-2000:]
    return response.json()


def add(call, name, entries):
    notes = call.collection.Collection(call.sqlite.open(), name, model="minilm")
    notes.add(call.collection.Entry(*entry) for entry in entries)


def search(call, name, searches):
    notes = call.collection.Collection(call.sqlite.open(), name, model="minilm")
    return [[vars(x) for x in notes.search(query, **options)] for query, options in searches]


def test_each_finds_the_same_in_what_either_stored(server):
    evaluate(server, add, "by_python", ENTRIES)
    typescript(server, "by_typescript", "await notes.add(entries)")
    expected = evaluate(server, search, "by_python", SEARCHES)
    ids = [[match["id"] for match in matches] for matches in expected]
    assert (ids[0][0], sorted(ids[2]), ids[3], ids[6]) == (
        "refund",
        ["café", "login"],
        [],
        ["café"],
    )
    script = """const found = await Promise.all(searches.map((each) => notes.search(...each)));
        return found.map((all) => all.map((x) => ({...x, similarity: x.similarity ?? null})))"""
    for found in (
        typescript(server, "by_python", script),
        typescript(server, "by_typescript", script),
        evaluate(server, search, "by_typescript", SEARCHES),
    ):
        for matches, wanted in zip(found, expected, strict=True):
            for match, other in zip(matches, wanted, strict=True):
                numbers = {x: pytest.approx(other[x], abs=1e-3) for x in ("score", "similarity")}
                assert match == other | numbers

    theirs, ours = typescript(
        server,
        "by_python",
        r"""return Promise.all(["by_python", "by_typescript"].map(async (name) => {
            const statement = "SELECT sql FROM sqlite_master WHERE instr(sql, ?) ORDER BY name";
            const rows = await database.execute(statement, [name]);
            return rows.map(({sql}) => sql.replaceAll(name, "").replace(/\s+/g, " "));
        }))""",
    )
    assert (ours, len(ours) >= 8) == (theirs, True)


def test_a_write_is_whole_and_keeps_to_its_filter(server):
    evaluate(server, add, "edited", ENTRIES)
    script = """
        async function* broken() { yield* entries.map((x) => ({...x, text: "lost"})); yield null; }
        const refused = await failure(() => notes.replace(broken()));
        await Promise.all([
            notes.replace([{...entries[0], metadata: {team: "sales"}}], {where: {team: "billing"}}),
            notes.add([{id: "new", text: "First"}, {id: "new", text: "Last"}]),
        ]);
        return [
            refused[0], await notes.get("refund"), await notes.get("card"), await notes.get("new"),
            await notes.delete({ids: ["n1", "n60", "absent"], where: {n: {$lt: 9}}}),
            await notes.delete({where: {n: {$gte: 0}}}),
            await notes.count(), await notes.count({where: {team: "sales"}}),
            await database.execute("SELECT name FROM temp.sqlite_master"),
        ];
    """
    refund = {"id": "refund", "text": ENTRIES[0][1], "metadata": {"team": "sales"}}
    new = {"id": "new", "text": "Last", "metadata": {}}
    assert typescript(server, "edited", script) == ["TypeError", refund, None, new, 1, 69, 4, 1, []]
    [found] = evaluate(server, search, "edited", [["Last lost charged", {"mode": "keyword"}]])
    assert [match["id"] for match in found] == ["new"]


def test_another_model_is_refused_until_it_replaces_everything(server):
    evaluate(server, add, "moved", ENTRIES[:2])
    script = """
        const [other, few] = [open("other"), entries.slice(0, 3)];
        const refused = [await failure(() => other.search("a"))];
        refused.push(await failure(() => other.add(few)));
        await other.replace(few);
        refused.push(await failure(() => notes.search("a")));
        return [...refused, (await other.search("a")).length];
    """
    *refused, count = typescript(server, "moved", script)
    assert ([name for name, _ in refused], count) == (["CollectionError"] * 3, 3)
    assert "made by `minilm`, and not by `other`" in refused[0][1]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        ('new collection.Collection(database, "a; b", {model: "m"})', "small letter"),
        ('notes.replace([], {team: "billing"})', "no option team"),
        ("notes.delete({where: {}})", "`replace([])` deletes all"),
        ("notes.delete({where: {$and: []}})", "tests a key"),
        ("notes.delete({where: {$or: [{n: 1}, {$and: [{}]}]}})", "tests a key"),
        ('notes.delete(["refund"])', "`{ ids }`"),
        ("notes.delete({where: {team: undefined}})", "compares `team`"),
        ("notes.count({where: {year: {$over: 1}}})", "`$over` is none of"),
        ('notes.search("a", {limit: 0})', "from 1 to 1000"),
    ],
)
def test_a_senseless_call_is_refused(server, call, says):
    assert says in typescript(server, "unused", f"return failure(() => {call})")[1]
