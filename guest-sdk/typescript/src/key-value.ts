/** Key-value stores, which outlive a request. A write is on disk when its promise resolves. */

import { increment } from "wasi:keyvalue/atomics@0.2.0-draft2";
import { setMany } from "wasi:keyvalue/batch@0.2.0-draft2";
import * as host from "wasi:keyvalue/store@0.2.0-draft2";
import { Handle, signed, translating } from "./host.js";

/** A store was not granted, or could not be read or written. */
export class KeyValueError extends Error {
  override name = "KeyValueError";
}

const NOT_GRANTED =
  "the store was not granted; add it to the component's `key_value_stores` in spin.toml";
const callHost = translating(
  (failure: host.Error) => new KeyValueError(failure.tag === "other" ? failure.val : NOT_GRANTED),
);

/** A string is stored as UTF-8. */
export type Value = string | Uint8Array;

class Store implements Disposable {
  readonly #bucket: Handle<host.Bucket>;

  constructor(label: string) {
    const closed = () => new KeyValueError("the store has been closed; open it again");
    this.#bucket = new Handle(
      callHost(() => host.open(label)),
      closed,
    );
  }

  async has(key: string): Promise<boolean> {
    return callHost(() => this.#bucket.open.exists(key));
  }

  async get(key: string): Promise<Uint8Array | undefined> {
    const stored = callHost(() => this.#bucket.open.get(key));
    return stored && new Uint8Array(stored);
  }

  async getText(key: string): Promise<string | undefined> {
    const stored = await this.get(key);
    return stored && new TextDecoder("utf-8", { ignoreBOM: true }).decode(stored);
  }

  /** `T` is taken on trust. */
  async getJson<T = unknown>(key: string): Promise<T | undefined> {
    const stored = await this.getText(key);
    return stored === undefined ? undefined : JSON.parse(stored);
  }

  async set(key: string, value: Value): Promise<void> {
    callHost(() => this.#bucket.open.set(key, bytes(value)));
  }

  async setJson(key: string, value: unknown): Promise<void> {
    await this.set(key, JSON.stringify(value));
  }

  /** Sets all of these or none, in one write to the disk. */
  async update(entries: Record<string, Value> | Iterable<readonly [string, Value]>): Promise<void> {
    const given = Symbol.iterator in entries ? [...entries] : Object.entries(entries);
    const pairs = given.map(([key, value]): [string, Uint8Array] => [key, bytes(value)]);
    callHost(() => setMany(this.#bucket.open, pairs));
  }

  /** Adds to a counter that starts from 0, in one step that no other request can split. */
  async increment(key: string, by = 1): Promise<number> {
    return Number(callHost(() => increment(this.#bucket.open, key, signed(by, "the increment"))));
  }

  /** A key that does not exist is no error. */
  async delete(key: string): Promise<void> {
    callHost(() => this.#bucket.open.delete(key));
  }

  async keys(): Promise<string[]> {
    const pages: host.KeyResponse[] = [];
    do pages.push(callHost(() => this.#bucket.open.listKeys(pages.at(-1)?.cursor)));
    while (pages.at(-1)?.cursor !== undefined);
    return pages.flatMap((page) => page.keys);
  }

  close(): void {
    this.#bucket.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}

export type { Store };

/** Opens one of the component's `key_value_stores`. */
export function open(label = "default"): Store {
  return new Store(label);
}

function bytes(value: Value): Uint8Array {
  if (typeof value === "string") return new TextEncoder().encode(value);
  if (value instanceof Uint8Array) return value;
  throw new TypeError(`a value must be a string or a Uint8Array, not ${typeof value}`);
}
