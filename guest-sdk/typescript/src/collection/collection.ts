/** A collection's calls, and its search. */

import { embedNow, rerank } from "../llm/retrieval.js";
import type { Connection } from "../sqlite/connection.js";
import { type Condition, condition, join, marks, matchesAll, type Where } from "./filters.js";
import { PROBE, Tables } from "./tables.js";
import { type Entries, type Entry, type Metadata, Write } from "./writing.js";

export interface Match {
  id: string;
  text: string;
  metadata: Metadata;
  /** What the matches were ordered by, highest first. Its scale depends on the search. */
  score: number;
  /** The cosine between its vector and the query's. Undefined in a search by keyword alone. */
  similarity: number | undefined;
}

export interface SearchOptions {
  /** Default: 5. */
  limit?: number;
  where?: Where;
  /** Default: hybrid. */
  mode?: "hybrid" | "vector" | "keyword";
  /** The name of a model that orders the matches. */
  reranker?: string;
}

/** By the numbers of their entries, best first. */
type Scores = Map<number, number>;
type Stored = { number: number; id: string; text: string; metadata: string };

const MODES = ["hybrid", "vector", "keyword"];
const MOST_MATCHES = 1000;
const MOST_WORDS = 64;
const LONGEST_PHRASE = 8;
/** Between spaces and the usual punctuation, so never with a quote in it. */
const WORD = /[^\0-/:-@[-`{-\xa9\xab\xbb\xbf\u2000-\u206f\u3000-\u3003\uff0c]+/g;
/** Reciprocal rank fusion's usual constant: it keeps one first place from outweighing the rest. */
const FUSION_OFFSET = 60;

/**
 * `model` embeds its texts and queries. The first write makes its tables.
 *
 * Each write happens whole or not at all, and searches see the earlier state until it has.
 */
export class Collection {
  readonly #tables: Tables;
  readonly #entries: string;
  readonly #model: string;

  constructor(database: Connection, name: string, options: { model: string }) {
    if (typeof options?.model !== "string") {
      throw new TypeError("a collection needs `{ model }`, the name of an embedding model");
    }
    this.#tables = new Tables(database, name);
    this.#entries = `${this.#tables.prefix}_entries`;
    this.#model = options.model;
  }

  /** Stores these, over any with the same ids. A text that has not changed is not embedded. */
  async add(entries: Entries): Promise<void> {
    using write = new Write(this.#tables, this.#model);
    await write.run(entries);
  }

  /** Adds these, and deletes all others that match `where`. Without it, the model may change. */
  async replace(entries: Entries, options: { where?: Where } = {}): Promise<void> {
    const replaced = this.#chosen(options);
    using write = new Write(this.#tables, this.#model);
    await write.run(entries, replaced, options.where === undefined);
  }

  /** Deletes the entries that have these ids and match `where`, and says how many there were. */
  async delete(options: { ids?: readonly string[]; where?: Where }): Promise<number> {
    const { ids, where = {} } = options ?? {};
    const areIds = Array.isArray(ids) && ids.every((id) => typeof id === "string");
    if (ids === undefined ? !Object.keys(where).length : !areIds) {
      throw new TypeError("delete takes `{ ids }` or `{ where }`; `replace([])` deletes all");
    }
    const filtered = this.#chosen(options, "ids");
    if (!ids && matchesAll(where)) {
      throw new TypeError("delete takes a filter that tests a key; `replace([])` deletes all");
    }
    const listed = {
      sql: "id IN (SELECT value FROM json_each(?))",
      parameters: [JSON.stringify(ids)],
    };
    const chosen = join("$and", [filtered, ...(ids ? [listed] : [])]);
    return this.#tables.locked(() => {
      if (!this.#tables.maker()) return 0;
      this.#tables.execute(`DELETE FROM ${this.#entries} WHERE ${chosen.sql}`, chosen.parameters);
      return this.#tables.execute<{ count: number }>("SELECT changes() AS count")[0]!.count;
    });
  }

  async get(id: string): Promise<Required<Entry> | undefined> {
    const statement = `SELECT * FROM ${this.#entries} WHERE id = ?`;
    const [row] = this.#tables.maker() ? this.#tables.execute<Stored>(statement, [id]) : [];
    return row && entryOf(row);
  }

  async count(options: { where?: Where } = {}): Promise<number> {
    const { sql, parameters } = this.#chosen(options);
    if (!this.#tables.maker()) return 0;
    const statement = `SELECT count(*) AS count FROM ${this.#entries} WHERE ${sql}`;
    return this.#tables.execute<{ count: number }>(statement, parameters)[0]!.count;
  }

  /** The best of the entries that match `where`. */
  async search(query: string, options: SearchOptions = {}): Promise<Match[]> {
    const { limit = 5, where = {}, mode = "hybrid", reranker } = options;
    if (typeof query !== "string") throw new TypeError("the query must be a string");
    if (!MODES.includes(mode)) throw new TypeError(`mode must be one of ${MODES.join(", ")}`);
    if (!Number.isInteger(limit) || limit < 1 || limit > MOST_MATCHES) {
      throw new RangeError(`limit must be a whole number from 1 to ${MOST_MATCHES}`);
    }
    const filter = this.#chosen(options, "limit", "mode", "reranker");
    const chosen = Object.keys(where).length ? filter : undefined;
    const depth = mode === "hybrid" || reranker ? Math.max(4 * limit, 20) : limit;
    const [vector, probe] =
      mode === "keyword" ? [] : embedNow(this.#model, [query, PROBE]).embeddings;
    const matches = this.#tables.snapshot(() => {
      const stored = this.#tables.maker();
      if (!stored) return [];
      if (probe) this.#tables.require(stored, { model: this.#model, probe });
      const rankings = vector ? [this.#byVector(vector, chosen, depth)] : [];
      if (mode !== "vector") rankings.push(this.#byKeyword(query, chosen, depth));
      const best = [...fuse(rankings)].sort((first, second) => second[1] - first[1]);
      return this.#fetch(new Map(best.slice(0, reranker ? depth : limit)), vector);
    });
    if (!reranker || !matches.length) return matches;
    const texts = matches.map(({ text }) => text);
    const { results } = await rerank(reranker, query, texts);
    return results.slice(0, limit).map(({ index, score }) => ({ ...matches[index]!, score }));
  }

  /** A filter that is given in the place of the options must not be taken for no filter. */
  #chosen(options: { where?: Where }, ...others: string[]): Condition {
    const known = ["where", ...others];
    const unknown = Object.keys(options).find((name) => !known.includes(name));
    if (unknown !== undefined) {
      throw new TypeError(`there is no option ${unknown}; the options are ${known.join(", ")}`);
    }
    const { where = {} } = options;
    return condition(this.#tables.prefix, where);
  }

  #among(column: string, chosen: Condition | undefined): Condition {
    if (!chosen) return { sql: "", parameters: [] };
    const numbers = `SELECT number FROM ${this.#entries} WHERE ${chosen.sql}`;
    return { sql: `AND ${column} IN (${numbers})`, parameters: chosen.parameters };
  }

  #byVector(vector: Float32Array, chosen: Condition | undefined, depth: number): Scores {
    const among = this.#among("rowid", chosen);
    const rows = this.#tables.execute<{ rowid: number; distance: number | null }>(
      `SELECT rowid, distance FROM ${this.#tables.prefix}_vectors
      WHERE vector MATCH ? AND k = ? ${among.sql} ORDER BY distance`,
      [vector, depth, ...among.parameters],
    );
    return new Map(rows.map(({ rowid, distance }) => [rowid, similarity(distance)]));
  }

  #byKeyword(query: string, chosen: Condition | undefined, depth: number): Scores {
    const words = keywords(query);
    if (!words.length) return new Map();
    // In quotes, nothing that a user types is FTS5's syntax.
    const anyWord = words.map((word) => `"${word}"`).join(" OR ");
    // Without the plus, FTS5 would run the whole query again for each number.
    const [among, table] = [this.#among("+rowid", chosen), `${this.#tables.prefix}_words`];
    const rows = this.#tables.execute<{ rowid: number; cost: number }>(
      `SELECT rowid, bm25(${table}) AS cost FROM ${table}
      WHERE ${table} MATCH ? ${among.sql} ORDER BY cost LIMIT ?`,
      [anyWord, ...among.parameters, depth],
    );
    return new Map(rows.map(({ rowid, cost }) => [rowid, -cost]));
  }

  #fetch(scores: Scores, vector: Float32Array | undefined): Match[] {
    const distance = `SELECT vec_distance_cosine(vector, ?1) FROM ${this.#tables.prefix}_vectors
      WHERE rowid = number`;
    const rows = this.#tables.execute<Stored & { distance: number | null }>(
      `SELECT *, CASE WHEN ?1 IS NOT NULL THEN (${distance}) END AS distance
      FROM ${this.#entries} WHERE number IN (${marks(scores.size)})`,
      [vector ?? null, ...scores.keys()],
    );
    const found = new Map(rows.map((row) => [row.number, row]));
    return Array.from(scores, ([number, score]) => {
      const row = found.get(number)!;
      return { ...entryOf(row), score, similarity: vector && similarity(row.distance) };
    });
  }
}

/** Words that punctuation joins, as in `ERR-12-34`, count alone and as a phrase. */
function keywords(query: string): string[] {
  const words = query.split(/\s+/).flatMap((joined) => {
    const parts = joined.match(WORD);
    return parts ? [...parts, parts.slice(0, LONGEST_PHRASE).join(" ")] : [];
  });
  return [...new Set(words)].slice(0, MOST_WORDS);
}

function entryOf({ id, text, metadata }: Stored): Required<Entry> {
  return { id, text, metadata: JSON.parse(metadata) };
}

/** A vector of zeros has no direction, and so no distance. */
function similarity(distance: number | null): number {
  return distance === null ? 0 : 1 - distance;
}

/** By places, since a cosine and a keyword's score cannot be compared. */
function fuse(rankings: Scores[]): Scores {
  if (rankings.length === 1) return rankings[0]!;
  const scores: Scores = new Map();
  for (const ranking of rankings) {
    [...ranking.keys()].forEach((number, at) => {
      scores.set(number, (scores.get(number) ?? 0) + 1 / (FUSION_OFFSET + at + 1));
    });
  }
  return scores;
}
