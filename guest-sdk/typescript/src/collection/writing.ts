/** Entries are embedded into a temporary table, with no lock held, and then stored all at once. */

import { embedNow } from "../llm/retrieval.js";
import { type Condition, isRecord, marks } from "./filters.js";
import { isSame, type Maker, PROBE, type Tables } from "./tables.js";

/** Anything that JSON can hold. A filter sees its strings, numbers, booleans and lists of those. */
export type Metadata = Record<string, unknown>;

export interface Entry {
  id: string;
  text: string;
  metadata?: Metadata;
}

export type Entries = Iterable<Entry> | AsyncIterable<Entry>;

const BATCH = 64;

export class Write implements Disposable {
  readonly #tables: Tables;
  readonly #entries: string;
  readonly #maker: Maker;
  // A name of its own, since other writes may be under way on this connection.
  readonly #staged = `temp.staged_${crypto.randomUUID().replaceAll("-", "")}`;

  constructor(tables: Tables, model: string) {
    this.#tables = tables;
    this.#entries = `${tables.prefix}_entries`;
    this.#maker = { model, probe: embedNow(model, PROBE).embeddings[0]! };
    tables.execute(`CREATE TABLE ${this.#staged} (id TEXT UNIQUE, metadata, text TEXT, vector)`);
  }

  /** Entries that are not given are deleted if `replaced` holds. `whole` says that it always does. */
  async run(entries: Entries, replaced?: Condition, whole = false): Promise<void> {
    const tables = this.#tables;
    this.#canKeep(whole); // Another model is refused before any entry is read.
    const batch: string[][] = [];
    for await (const entry of entries) {
      if (batch.push(row(entry)) === BATCH) this.#stage(batch.splice(0));
    }
    if (batch.length) this.#stage(batch);
    this.#embed(this.#canKeep(whole));
    tables.locked(() => {
      if (!this.#canKeep(whole)) {
        if (tables.maker()) tables.drop();
        tables.create(this.#maker);
      }
      this.#embed(true); // Only what another writer has changed in the meantime.
      this.#store(replaced);
    });
  }

  [Symbol.dispose](): void {
    this.#tables.attempt(`DROP TABLE ${this.#staged}`);
  }

  /** Whether there are stored vectors that go with new ones. */
  #canKeep(whole: boolean): boolean {
    const stored = this.#tables.maker();
    if (stored && !whole) this.#tables.require(stored, this.#maker);
    return stored !== undefined && isSame(stored, this.#maker);
  }

  #stage(rows: string[][]): void {
    const values = marks(rows.length, "(?, ?, ?, NULL)");
    this.#tables.execute(`INSERT OR REPLACE INTO ${this.#staged} VALUES ${values}`, rows.flat());
  }

  #embed(canKeep: boolean): void {
    const kept = `SELECT 1 FROM ${this.#entries} WHERE id = new.id AND text = new.text`;
    const lacking = `SELECT rowid, text FROM ${this.#staged} AS new
      WHERE rowid > ? AND vector IS NULL ${canKeep ? `AND NOT EXISTS (${kept})` : ""}
      ORDER BY rowid LIMIT ${BATCH}`;
    for (let last = 0; ;) {
      const rows = this.#tables.execute<{ rowid: number; text: string }>(lacking, [last]);
      if (!rows.length) return;
      const [numbers, texts] = [rows.map(({ rowid }) => rowid), rows.map(({ text }) => text)];
      const { packed } = embedNow(this.#maker.model, texts);
      this.#tables.execute(
        `UPDATE ${this.#staged} AS new SET vector = substr(?1, 1 + ?2 * batch.key, ?2)
        FROM json_each(?3) AS batch WHERE new.rowid = batch.value`,
        [packed, this.#maker.probe.byteLength, JSON.stringify(numbers)],
      );
      last = numbers.at(-1)!;
    }
  }

  #store(replaced: Condition | undefined): void {
    const [tables, entries, staged] = [this.#tables, this.#entries, this.#staged];
    if (replaced) {
      const gone = `${replaced.sql} AND id NOT IN (SELECT id FROM ${staged})`;
      tables.execute(`DELETE FROM ${entries} WHERE ${gone}`, replaced.parameters);
    }
    const embedded = `FROM ${staged} AS new WHERE new.vector IS NOT NULL`;
    for (const statement of [
      `DELETE FROM ${entries} WHERE id IN (SELECT id ${embedded})`,
      `UPDATE ${entries} AS old SET metadata = (SELECT metadata FROM ${staged} WHERE id = old.id)
      WHERE number IN (
        SELECT number FROM ${staged} AS new CROSS JOIN ${entries} AS kept USING (id)
        WHERE kept.metadata != new.metadata
      )`,
      `INSERT INTO ${entries} (id, metadata, text) SELECT id, metadata, text ${embedded}`,
      `INSERT INTO ${tables.prefix}_vectors (rowid, vector)
      SELECT (SELECT number FROM ${entries} WHERE id = new.id), vector ${embedded}`,
    ]) {
      tables.execute(statement);
    }
  }
}

function row(entry: Entry): string[] {
  const { id, text, metadata = {} } = entry ?? {};
  if (typeof id !== "string" || typeof text !== "string" || !isRecord(metadata)) {
    throw new TypeError(
      "an entry has strings as `id` and `text`, and may have a `metadata` object",
    );
  }
  return [id, JSON.stringify(metadata), text];
}
