/** How a collection is stored. Every SDK reads and writes the same: a change needs a new LAYOUT. */

import {
  type Connection,
  executeNow,
  type Parameter,
  type Row,
  SqliteError,
} from "../sqlite/connection.js";

/** The collection was made by another model, or by a newer SDK. */
export class CollectionError extends Error {
  override name = "CollectionError";
}

/** A model is known by its vector for this text, since an operator can give its name to another. */
export const PROBE = "Which model made these vectors?";

const LAYOUT = 1;
const SAME_MODEL_COSINE = 0.9;
const CATALOG = `CREATE TABLE IF NOT EXISTS wasmllm_collections (
  name TEXT PRIMARY KEY, layout INTEGER NOT NULL, model TEXT NOT NULL, probe BLOB NOT NULL
)`;

function schema(t: string, dimensions: number): string[] {
  const addFields = `INSERT INTO ${t}_fields SELECT DISTINCT field.key, item.atom, new.number
    FROM json_each(new.metadata) AS field,
      json_each(iif(field.type = 'array', field.value, json_array(field.atom))) AS item
    WHERE item.atom IS NOT NULL`;
  return [
    `CREATE TABLE ${t}_entries (
      number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, metadata TEXT NOT NULL,
      text TEXT NOT NULL
    )`,
    `CREATE TABLE ${t}_fields (
      key TEXT NOT NULL, value NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (key, value, number)
    ) WITHOUT ROWID`,
    `CREATE INDEX ${t}_fields_number ON ${t}_fields (number)`,
    `CREATE VIRTUAL TABLE ${t}_words USING fts5(
      text, content=${t}_entries, content_rowid=number,
      tokenize='porter unicode61 remove_diacritics 2'
    )`,
    `CREATE VIRTUAL TABLE ${t}_vectors USING vec0(
      vector float[${dimensions}] distance_metric=cosine, chunk_size=128
    )`,
    `CREATE TRIGGER ${t}_added AFTER INSERT ON ${t}_entries BEGIN
      INSERT INTO ${t}_words (rowid, text) VALUES (new.number, new.text);
      ${addFields};
    END`,
    `CREATE TRIGGER ${t}_changed AFTER UPDATE OF metadata ON ${t}_entries BEGIN
      DELETE FROM ${t}_fields WHERE number = old.number;
      ${addFields};
    END`,
    `CREATE TRIGGER ${t}_removed AFTER DELETE ON ${t}_entries BEGIN
      INSERT INTO ${t}_words (${t}_words, rowid, text) VALUES ('delete', old.number, old.text);
      DELETE FROM ${t}_fields WHERE number = old.number;
      DELETE FROM ${t}_vectors WHERE rowid = old.number;
    END`,
  ];
}

/** The model that made some vectors. */
export interface Maker {
  model: string;
  probe: Float32Array;
}

/** Another precision or another machine gives nearly the same vector, and will do. */
export function isSame(one: Maker, other: Maker): boolean {
  if (one.model !== other.model || one.probe.length !== other.probe.length) return false;
  const product = one.probe.reduce((sum, value, at) => sum + value * other.probe[at]!, 0);
  return product >= SAME_MODEL_COSINE * Math.hypot(...one.probe) * Math.hypot(...other.probe);
}

export class Tables {
  readonly prefix: string;
  readonly #database: Connection;
  readonly #name: string;

  constructor(database: Connection, name: string) {
    if (typeof name !== "string" || !/^[a-z][a-z0-9_]{0,63}$/.test(name)) {
      throw new TypeError(
        "a collection's name is a small letter, and then up to 63 small letters, digits and underscores",
      );
    }
    this.prefix = `collection_${name}`;
    this.#database = database;
    this.#name = name;
  }

  execute<T = Row>(statement: string, parameters: readonly Parameter[] = []): T[] {
    return executeNow<T>(this.#database, statement, parameters);
  }

  /** For cleaning up after a failure, which may have done so already. */
  attempt(...statements: string[]): void {
    try {
      for (const statement of statements) this.execute(statement);
    } catch (error) {
      if (!(error instanceof SqliteError)) throw error;
    }
  }

  /** Undefined if the collection has never been written to. */
  maker(): Maker | undefined {
    if (!this.execute("SELECT 1 FROM sqlite_master WHERE name = 'wasmllm_collections'").length)
      return;
    const [row] = this.execute<{ layout: number; model: string; probe: Uint8Array }>(
      "SELECT * FROM wasmllm_collections WHERE name = ?",
      [this.#name],
    );
    if (row && row.layout !== LAYOUT) {
      throw new CollectionError(
        `the collection \`${this.#name}\` has layout ${row.layout}, and this SDK knows only ` +
          `${LAYOUT}; build the app with a newer wasmllm`,
      );
    }
    return row && { model: row.model, probe: new Float32Array(row.probe.buffer) };
  }

  require(stored: Maker, given: Maker): void {
    if (isSame(stored, given)) return;
    const cause =
      stored.model === given.model ? "which is now another model" : `and not by \`${given.model}\``;
    throw new CollectionError(
      `the vectors of the collection \`${this.#name}\` were made by \`${stored.model}\`, ` +
        `${cause}; go back to that model, or embed every text again with \`replace\``,
    );
  }

  create({ model, probe }: Maker): void {
    for (const statement of schema(this.prefix, probe.length)) this.execute(statement);
    this.execute("INSERT INTO wasmllm_collections VALUES (?, ?, ?, ?)", [
      this.#name,
      LAYOUT,
      model,
      probe,
    ]);
  }

  drop(): void {
    for (const part of ["entries", "fields", "words", "vectors"]) {
      this.execute(`DROP TABLE ${this.prefix}_${part}`);
    }
    this.execute("DELETE FROM wasmllm_collections WHERE name = ?", [this.#name]);
  }

  /** A transaction, or a part of the app's own if it has begun one. */
  snapshot<T>(work: () => T): T {
    this.execute("SAVEPOINT collection");
    try {
      const result = work();
      this.execute("RELEASE collection");
      return result;
    } catch (error) {
      this.attempt("ROLLBACK TO collection", "RELEASE collection");
      throw error;
    }
  }

  locked<T>(work: () => T): T {
    this.execute(CATALOG);
    return this.snapshot(() => {
      // A write waits its turn only if it comes before the transaction's first read.
      this.execute("DELETE FROM wasmllm_collections WHERE 0");
      return work();
    });
  }
}
