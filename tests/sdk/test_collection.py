"""A collection on the fakes. tests/capabilities/test_collection.py has one in a real guest."""

import operator
import random

import numpy as np
import pytest

from wasmllm_sdk import llm, sqlite
from wasmllm_sdk._bindings.imports import llm_retrieval
from wasmllm_sdk.collection import Collection, CollectionError, Entry
from wasmllm_sdk.collection._filters import matches_all
from wasmllm_sdk.testing import FakeLlm, FakeSqlite

WORDS = "red green blue fox bird fish runs swims flies quickly slowly home".split()  # noqa: SIM905
VALUES = [1, 2, 2.5, -3, "1", "a", "b", "é\"'", ""]
KEYS = ["a", "b.c", "d\"']"]
RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


@pytest.fixture
def database():
    with FakeLlm(), FakeSqlite(), sqlite.open() as opened:
        yield opened


@pytest.fixture
def notes(database):
    return Collection(database, "notes", model="embedder")


@pytest.fixture
def embedded(database, monkeypatch):
    """The texts that reach the model."""
    texts, embed = [], llm_retrieval.embed
    with monkeypatch.context() as patches:
        patches.setattr(llm_retrieval, "embed", lambda m, new: texts.extend(new) or embed(m, new))
        yield texts


def ids(matches):
    return [match.id for match in matches]


def some_entry(chance):
    def value():
        return chance.choice([*VALUES, None, {"a": 1}, chance.choices([*VALUES, None, [1]], k=3)])

    metadata = {key: value() for key in chance.sample(KEYS, 2)}
    return Entry(f"id {chance.randrange(150)}", " ".join(chance.choices(WORDS, k=6)), metadata)


def some_filter(chance, depth=2):
    if depth and chance.random() < 0.3:
        parts = [some_filter(chance, depth - 1) for _ in range(chance.randrange(3))]
        return {chance.choice(["$and", "$or"]): parts}
    value, several = chance.choice(VALUES), chance.sample(VALUES, chance.randrange(4))
    tests = [value, {"$in": several}, {"$nin": several}, {"$ne": value}]
    return {chance.choice(KEYS): chance.choice([*tests, {chance.choice([*RANGES]): value}])}


def holds(where, metadata):
    [(key, test)] = where.items()
    if key in ("$and", "$or"):
        return (all if key == "$and" else any)(holds(each, metadata) for each in test)
    [(name, operand)] = test.items() if isinstance(test, dict) else [("$eq", test)]
    stored = metadata.get(key) if isinstance(metadata.get(key), list) else [metadata.get(key)]
    stored = [each for each in stored if isinstance(each, str | int | float)]
    if name in RANGES:
        alike = [each for each in stored if isinstance(each, str) == isinstance(operand, str)]
        return any(RANGES[name](each, operand) for each in alike)
    found = any(each in (operand if isinstance(operand, list) else [operand]) for each in stored)
    return found == (name in ("$eq", "$in"))


@pytest.mark.parametrize("seed", range(3))
def test_it_behaves_as_a_dict_that_is_searched_exactly(database, notes, seed):
    chance, expected = random.Random(seed), {}
    for _ in range(40):
        entries = [some_entry(chance) for _ in range(chance.choice([0, 3, 100]))]
        entries += [Entry(x.id, x.text, {"a": 2}) for x in list(expected.values())[:2]]
        where, step = some_filter(chance), chance.choice(["add", "add", "replace", "delete"])
        matching = [key for key, entry in expected.items() if holds(where, entry.metadata)]
        if step != "add":
            expected = {key: entry for key, entry in expected.items() if key not in matching}
        if step == "delete":
            # Alone, a filter that tests no key is refused.
            assert notes.delete(matching if matches_all(where) else None, where=where) == len(
                matching
            )
        else:
            notes.add(iter(entries)) if step == "add" else notes.replace(entries, where=where)
            expected |= {entry.id: entry for entry in entries}

        where, word = some_filter(chance), chance.choice(WORDS)
        among = [entry for entry in expected.values() if holds(where, entry.metadata)]
        assert (notes.count(), notes.count(where=where)) == (len(expected), len(among))
        found = notes.search(word, where=where, mode="keyword", limit=1000)
        assert set(ids(found)) == {entry.id for entry in among if word in entry.text.split()}
        query, *vectors = llm.generate_embeddings("m", [word, *(x.text for x in among)]).embeddings
        exact = sorted((float(np.dot(query, vector)) for vector in vectors), reverse=True)[:7]
        found = notes.search(word, where=where, mode="vector", limit=7)
        assert [match.similarity for match in found] == pytest.approx(exact, abs=1e-5)
        assert all(Entry(x.id, x.text, x.metadata) == expected[x.id] for x in found)
    assert all(notes.get(key) == entry for key, entry in expected.items())
    words = "collection_notes_words"
    database.execute(f"INSERT INTO {words} ({words}, rank) VALUES ('integrity-check', 1)")
    [vectors] = database.execute("SELECT count(*) AS n FROM collection_notes_vectors")
    assert vectors["n"] == len(expected)


def test_a_search_joins_what_each_way_finds(notes):
    # The fake's vectors know no stems, and its likeness falls with a text's length.
    notes.add(Entry(f"filler {n}", f"other {n}") for n in range(30))
    notes.add([Entry("stem", "Cafés were running"), Entry("both", "run")])
    assert ids(notes.search("run", limit=2, mode="vector"))[0] == "both"
    assert ids(notes.search("cafe", mode="keyword")) == ["stem"]
    first, second = notes.search("run", limit=2)
    assert (first.id, first.score, first.similarity) == ("both", 2 / 61, pytest.approx(1))
    assert (second.id, second.similarity) == ("stem", pytest.approx(0))
    [best] = notes.search("other 7", limit=1, mode="keyword", reranker="reranker")
    assert (best.id, best.score, best.similarity) == ("filler 7", pytest.approx(1), None)


@pytest.mark.parametrize(
    "query", ['"', "fox AND", "NEAR(", "text: *", "a\0b", "", "' OR 1 --", "?"]
)
def test_a_query_is_never_syntax(notes, query):
    notes.add([Entry("'; --\"", "fox\0bird", {"x": True})])
    assert ids(notes.search(query, where={"x": True})) == ["'; --\""]
    assert notes.delete(["'; --\"", "absent"]) == 1


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("Ann's", ["Ann wrote"]),
        ("l\u2019avion", ["un avion"]),
        ("refund/avion,ann", ["Ann wrote", "un avion"]),
        ("ERR-34-12", ["ERR-34-12", "ERR-12-34"]),
        ("हिन्दी?", ["हिन्दी भाषा"]),
    ],
)
def test_a_query_is_split_at_punctuation_as_a_text_is(notes, query, found):
    texts = ["Ann wrote", "un avion", "ERR-12-34", "ERR-34-12", "हिन्दी भाषा", "ह"]
    notes.add(Entry(text, text) for text in texts)
    assert ids(notes.search(query, mode="keyword")) == found


def test_only_new_texts_are_embedded(notes, embedded):
    notes.add([Entry("a", "one"), Entry("b", "two"), Entry("c", "three")])
    embedded.clear()
    notes.replace([Entry("a", "one", {"new": 1}), Entry("b", "changed")])
    assert embedded[1:] == ["changed"]
    assert (notes.count(), ids(notes.search("one", where={"new": 1}))) == (2, ["a"])


def test_a_writer_that_gets_in_between_loses_no_vector(notes, monkeypatch):
    notes.add([Entry("a", "one")])
    embed = llm.generate_embeddings

    def meddle(model, texts):
        if texts == ["two"]:
            with sqlite.open() as other:
                Collection(other, "notes", model="embedder").delete(["a"])
        return embed(model, texts)

    monkeypatch.setattr(llm, "generate_embeddings", meddle)
    notes.add([Entry("a", "one"), Entry("b", "two")])
    assert ids(notes.search("one", mode="vector")) == ["a", "b"]


def test_another_models_vectors_are_refused(database, notes, monkeypatch):
    notes.add([Entry("a", "one")])
    other = Collection(database, "notes", model="other")
    for use in (lambda x: x.search("one"), lambda x: x.add([]), lambda x: x.replace([], where={})):
        with pytest.raises(CollectionError, match="made by `embedder`, and not by `other`"):
            use(other)
    other.replace([Entry("a", "one"), Entry("b", "two")])
    assert ids(other.search("two")) == ["b", "a"]

    embed = llm.generate_embeddings
    monkeypatch.setattr(llm, "generate_embeddings", lambda m, x: embed(m, [t[::-1] for t in x]))
    with pytest.raises(CollectionError, match="`other`, which is now another model"):
        other.search("two")
    database.execute("UPDATE wasmllm_collections SET layout = 2")
    with pytest.raises(CollectionError, match="layout 2"):
        other.count()


def test_a_write_that_fails_changes_nothing(database, notes):
    assert (notes.search("a"), notes.count(), notes.get("a"), notes.delete(["a"])) == (
        [],
        0,
        None,
        0,
    )
    notes.add([Entry("a", "one")])
    with pytest.raises(ValueError, match="JSON"):
        notes.replace([*(Entry(str(n), "x") for n in range(99)), Entry("b", "x", {"n": np.nan})])

    def abandon():
        with database.transaction():
            notes.replace([Entry("b", "two")])
            raise KeyError(ids(notes.search("two")))

    with pytest.raises(KeyError, match="'b'"):
        abandon()
    assert ids(notes.search("one")) == ["a"]
    assert database.execute("SELECT name FROM temp.sqlite_master") == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda notes: notes.add(["text"]), "takes `Entry"),
        (lambda notes: notes.add([Entry(1, "text")]), "an id must be a string"),
        (lambda notes: notes.delete("id"), "a list of ids"),
        (lambda notes: notes.delete(where={}), "a list of ids, or a filter"),
        (lambda notes: notes.delete(where={"$and": []}), "tests a key"),
        (lambda notes: notes.delete(where={"$or": [{"n": 1}, {"$and": [{}]}]}), "tests a key"),
        (lambda notes: notes.search("a", limit=0), "from 1 to 1000"),
        (lambda notes: notes.search("a", mode="fuzzy"), "hybrid, vector, keyword"),
        (lambda notes: notes.search("a", where={"a": [1]}), r"use `\$in`"),
        (lambda notes: notes.search("a", where={"a": None}), "not with NoneType"),
        (lambda notes: notes.search("a", where={"a": {"$like": 1}}), "is none of"),
        (lambda notes: notes.count(where={"a": {"$eq": {"$ne": ""}}}), "not with dict"),
        (lambda notes: notes.search("a", where=[]), "must be a dict"),
        (lambda notes: Collection(None, "a; DROP", model="m"), "cannot name"),
    ],
)
def test_mistakes_are_named(notes, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(notes)
