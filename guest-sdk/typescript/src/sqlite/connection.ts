/** A connection, and the values that pass through it. */

import * as host from "spin:sqlite/sqlite@3.0.0";
import { Handle, signed, translating } from "../host.js";

/** An integer comes back as a `bigint` only if a `number` could not hold it exactly. */
export type Value = number | bigint | string | Uint8Array | null;
/** A boolean is stored as 0 or 1, and a `Float32Array` as its bytes. */
export type Parameter = Value | boolean | Float32Array;
/** Values by the names of their columns. Tell two columns of one name apart with `AS`. */
export type Row = Record<string, Value>;

/** A database was not granted, or a statement failed. */
export class SqliteError extends Error {
  override name = "SqliteError";
}

const callHost = translating((failure: host.Error) => {
  if (failure.tag === "io") return new SqliteError(failure.val);
  if (failure.tag === "database-full") return new SqliteError("the database or its disk is full");
  return new SqliteError(
    "the database was not granted; add it to the component's `sqlite_databases` in spin.toml",
  );
});

let resourceOf: (connection: Connection) => host.Connection;

/** Outside `transaction`, each statement is committed by itself. */
class Connection implements Disposable {
  readonly #connection: Handle<host.Connection>;

  static {
    resourceOf = (connection) => connection.#connection.open;
  }

  constructor(label: string) {
    const closed = () => new SqliteError("the connection has been closed; open it again");
    this.#connection = new Handle(
      callHost(() => host.Connection.open(label)),
      closed,
    );
  }

  /** Runs one statement, with a parameter for each `?` in it. `T` is taken on trust. */
  async execute<T = Row>(statement: string, parameters: readonly Parameter[] = []): Promise<T[]> {
    return executeNow<T>(this, statement, parameters);
  }

  /** Commits the statements of `work` together, or none of them if it throws. */
  async transaction<T>(work: () => T | Promise<T>): Promise<T> {
    await this.execute("BEGIN IMMEDIATE");
    try {
      const result = await work();
      await this.execute("COMMIT");
      return result;
    } catch (error) {
      await this.execute("ROLLBACK").catch(() => {}); // Some failures have rolled it back already.
      throw error;
    }
  }

  get lastInsertRowid(): number | bigint {
    return narrowed(this.#connection.open.lastInsertRowid());
  }

  /** How many rows the last INSERT, UPDATE or DELETE changed. */
  get changes(): number {
    return Number(this.#connection.open.changes());
  }

  close(): void {
    this.#connection.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}

export type { Connection };

/** Opens one of the component's `sqlite_databases`. */
export function open(label = "default"): Connection {
  return new Connection(label);
}

/** Without a promise, so that no other task's statement can come between two of these. */
export function executeNow<T = Row>(
  connection: Connection,
  statement: string,
  parameters: readonly Parameter[] = [],
): T[] {
  if (!Array.isArray(parameters)) {
    throw new TypeError("parameters must be an array, with a value for each `?`");
  }
  const values = parameters.map(toHost);
  const { columns, rows } = callHost(() => resourceOf(connection).execute(statement, values));
  return Array.from(
    rows,
    (row) => Object.fromEntries(row.values.map((value, at) => [columns[at], fromHost(value)])) as T,
  );
}

function toHost(value: Parameter): host.Value {
  if (value === null) return { tag: "null" };
  if (value instanceof Uint8Array || value instanceof Float32Array) {
    return { tag: "blob", val: new Uint8Array(value.buffer, value.byteOffset, value.byteLength) };
  }
  switch (typeof value) {
    case "string":
      return { tag: "text", val: value };
    case "boolean":
      return { tag: "integer", val: BigInt(value) };
    case "bigint":
      return { tag: "integer", val: signed(value, "a parameter") };
    case "number":
      return Number.isSafeInteger(value)
        ? { tag: "integer", val: BigInt(value) }
        : { tag: "real", val: value };
  }
  throw new TypeError(
    `SQLite cannot store this ${typeof value}; pass a number, text, bytes or null`,
  );
}

function fromHost(value: host.Value): Value {
  if (value.tag === "null") return null;
  if (value.tag === "blob") return new Uint8Array(value.val);
  return value.tag === "integer" ? narrowed(value.val) : value.val;
}

function narrowed(integer: bigint): number | bigint {
  return Number.isSafeInteger(Number(integer)) ? Number(integer) : integer;
}
