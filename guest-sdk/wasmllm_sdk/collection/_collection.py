"""A collection's calls, and its search."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from wasmllm_sdk import _host, llm
from wasmllm_sdk.collection._filters import Condition, condition, join, marks, matches_all
from wasmllm_sdk.collection._tables import PROBE, Maker, Tables
from wasmllm_sdk.collection._types import Entry, Match, Where
from wasmllm_sdk.collection._writing import write
from wasmllm_sdk.sqlite import Connection

_MODES = ("hybrid", "vector", "keyword")
_MOST_MATCHES = 1000
_MOST_WORDS = 64
_LONGEST_PHRASE = 8
_WORD = re.compile(r"[^\0-/:-@[-`{-\xa9\xab\xbb\xbf\u2000-\u206f\u3000-\u3003\uff0c]+")
"""Between spaces and the usual punctuation, so never with a quote in it."""
_FUSION_OFFSET = 60
"""Reciprocal rank fusion's usual constant: it keeps one first place from outweighing the rest."""


class Collection:
    """`model` embeds its texts and queries. The first write makes its tables.

    Each write happens whole or not at all, and searches see the earlier state until it has.
    """

    def __init__(self, database: Connection, name: str, *, model: str) -> None:
        self._tables = Tables(database, name)
        self._prefix, self._execute = self._tables.prefix, database.execute
        self._model = _host.text(model, "model")

    def add(self, entries: Iterable[Entry]) -> None:
        """Store these, over any with the same ids. A text that has not changed is not embedded."""
        write(self._tables, self._model, entries, None, whole=False)

    def replace(self, entries: Iterable[Entry], *, where: Where | None = None) -> None:
        """Add these, and delete all others that match `where`. Without it, the model may change."""
        write(self._tables, self._model, entries, self._condition(where), whole=where is None)

    def delete(self, ids: Iterable[str] | None = None, *, where: Where | None = None) -> int:
        """Delete the entries that have these ids and match `where`, and say how many there were."""
        chosen = self._condition(where)
        if isinstance(ids, str) or (ids is None and matches_all(where or {})):
            raise TypeError(
                "delete takes a list of ids, or a filter that tests a key; "
                "`replace([])` deletes all"
            )
        if ids is not None:
            listed = json.dumps([_host.text(each, "an id") for each in ids])
            among = Condition("id IN (SELECT value FROM json_each(?))", [listed])
            chosen = join("$and", [chosen, among])
        with self._tables.locked():
            if not self._tables.maker():
                return 0
            statement = f"DELETE FROM {self._prefix}_entries WHERE {chosen.sql}"
            self._execute(statement, chosen.parameters)
            return int(self._execute("SELECT changes() AS count")[0]["count"])

    def get(self, id: str) -> Entry | None:
        statement = f"SELECT text, metadata FROM {self._prefix}_entries WHERE id = ?"
        for row in self._execute(statement, [id]) if self._tables.maker() else ():
            return Entry(id, row["text"], json.loads(row["metadata"]))
        return None

    def count(self, *, where: Where | None = None) -> int:
        chosen = self._condition(where)
        if not self._tables.maker():
            return 0
        statement = f"SELECT count(*) AS count FROM {self._prefix}_entries WHERE {chosen.sql}"
        return int(self._execute(statement, chosen.parameters)[0]["count"])

    def search(
        self,
        query: str,
        *,
        limit: int = 5,
        where: Where | None = None,
        mode: Literal["hybrid", "vector", "keyword"] = "hybrid",
        reranker: str | None = None,
    ) -> list[Match]:
        """The best of the entries that match `where`. `reranker` names a model to order them."""
        query = _host.text(query, "the query")
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
        if not 1 <= _host.signed(limit, "limit") <= _MOST_MATCHES:
            raise ValueError(f"limit must be from 1 to {_MOST_MATCHES}, not {limit}")
        chosen = self._condition(where) if where is not None and where != {} else None
        depth = max(4 * limit, 20) if mode == "hybrid" or reranker else limit
        vector = maker = None
        if mode != "keyword":
            embedded = llm.generate_embeddings(self._model, [query, PROBE])
            size = 4 * embedded.dimensions
            vector, maker = embedded.packed[:size], Maker(self._model, embedded.packed[size:])
        with self._tables.snapshot():
            if (stored := self._tables.maker()) is None:
                return []
            if maker:
                self._tables.require(stored, maker)
            rankings = [self._by_vector(vector, chosen, depth)] if vector else []
            if mode != "vector":
                rankings.append(self._by_keyword(query, chosen, depth))
            best = sorted(_fuse(rankings).items(), key=lambda scored: -scored[1])
            matches = self._fetch(dict(best[: depth if reranker else limit]), vector)
        if reranker and matches:
            ranked = llm.rerank(reranker, query, [match.text for match in matches]).results
            return [dataclasses.replace(matches[x.index], score=x.score) for x in ranked[:limit]]
        return matches

    def _condition(self, where: Where | None) -> Condition:
        return condition(self._prefix, {} if where is None else where)

    def _numbers(self, column: str, chosen: Condition | None) -> Condition:
        if chosen is None:
            return Condition("")
        numbers = f"SELECT number FROM {self._prefix}_entries WHERE {chosen.sql}"
        return Condition(f"AND {column} IN ({numbers})", chosen.parameters)

    def _by_vector(self, vector: bytes, chosen: Condition | None, depth: int) -> dict[int, float]:
        among = self._numbers("rowid", chosen)
        rows = self._execute(
            f"""SELECT rowid, distance FROM {self._prefix}_vectors
            WHERE vector MATCH ? AND k = ? {among.sql} ORDER BY distance""",
            [vector, depth, *among.parameters],
        )
        return {row["rowid"]: _similarity(row["distance"]) for row in rows}

    def _by_keyword(self, query: str, chosen: Condition | None, depth: int) -> dict[int, float]:
        if not (words := _keywords(query)):
            return {}
        # In quotes, nothing that a user types is FTS5's syntax.
        any_word = " OR ".join(f'"{word}"' for word in words)
        # Without the plus, FTS5 would run the whole query again for each number.
        among, table = self._numbers("+rowid", chosen), f"{self._prefix}_words"
        rows = self._execute(
            f"""SELECT rowid, bm25({table}) AS cost FROM {table}
            WHERE {table} MATCH ? {among.sql} ORDER BY cost LIMIT ?""",
            [any_word, *among.parameters, depth],
        )
        return {row["rowid"]: -row["cost"] for row in rows}

    def _fetch(self, scores: dict[int, float], vector: bytes | None) -> list[Match]:
        distance = f"""SELECT vec_distance_cosine(vector, ?1) FROM {self._prefix}_vectors
            WHERE rowid = number"""
        rows = self._execute(
            f"""SELECT *, CASE WHEN ?1 IS NOT NULL THEN ({distance}) END AS distance
            FROM {self._prefix}_entries WHERE number IN ({marks(len(scores))})""",
            [vector, *scores],
        )
        found = {
            row["number"]: Match(
                row["id"],
                row["text"],
                json.loads(row["metadata"]),
                scores[row["number"]],
                _similarity(row["distance"]) if vector else None,
            )
            for row in rows
        }
        return [found[number] for number in scores]


def _keywords(query: str) -> list[str]:
    """Words that punctuation joins, as in `ERR-12-34`, count alone and as a phrase."""
    words = []
    for parts in filter(None, map(_WORD.findall, query.split())):
        words += [*parts, " ".join(parts[:_LONGEST_PHRASE])]
    return list(dict.fromkeys(words))[:_MOST_WORDS]


def _similarity(distance: float | None) -> float:
    """A vector of zeros has no direction, and so no distance."""
    return 0.0 if distance is None else 1 - distance


def _fuse(rankings: list[dict[int, float]]) -> dict[int, float]:
    """By places, since a cosine and a keyword's score cannot be compared."""
    if len(rankings) == 1:
        return rankings[0]
    scores: dict[int, float] = defaultdict(float)
    for ranking in rankings:
        for place, number in enumerate(ranking, 1):
            scores[number] += 1 / (_FUSION_OFFSET + place)
    return scores
