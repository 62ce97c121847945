/** Responses that leave piece by piece. */

import { exit } from "wasi:cli/exit@0.2.6";
import { log } from "./handler.js";

type Source<T> = AsyncIterable<T> | Iterable<T>;

const LINE_BREAK = /\r\n|\r|\n/;

/** A server-sent event. A string is sent as it is, and other data as JSON. */
export class Event {
  readonly data: unknown;
  readonly name: string | undefined;
  readonly id: string | undefined;

  constructor(data: unknown, { name, id }: { name?: string; id?: string } = {}) {
    if (LINE_BREAK.test(`${name}${id}`))
      throw new TypeError("an event's name and id cannot hold a line break");
    this.data = data;
    this.name = name;
    this.id = id;
  }

  toString(): string {
    const text = typeof this.data === "string" ? this.data : JSON.stringify(this.data ?? null);
    const fields = [
      ["event", this.name],
      ["id", this.id],
      ...text.split(LINE_BREAK).map((line) => ["data", line]),
    ];
    return `${fields.map(([name, value]) => (value === undefined ? "" : `${name}: ${value}\n`)).join("")}\n`;
  }
}

/** Server-sent events, as a `streamResponse`. An item is an `Event`, or its data. */
export function eventResponse(events: Source<unknown>, init: ResponseInit = {}): Promise<Response> {
  async function* encoded() {
    for await (const event of events)
      yield String(event instanceof Event ? event : new Event(event));
  }
  const headers = withDefaults(init.headers, {
    "content-type": "text/event-stream",
    "cache-control": "no-store",
    "x-accel-buffering": "no", // Or nginx holds the events back until it has a buffer full.
  });
  return streamResponse(encoded(), { ...init, headers });
}

/**
 * Sends each piece as soon as it is made, as plain text unless `init` says otherwise.
 *
 * It waits for the first piece, so that an error before that becomes an error status. One after it
 * cuts the connection.
 */
export async function streamResponse(
  pieces: Source<string | Uint8Array>,
  init: ResponseInit = {},
): Promise<Response> {
  async function* encoded() {
    for await (const piece of pieces) {
      // A copy, because the engine takes a chunk's whole buffer away from its owner.
      if (piece instanceof Uint8Array) yield piece.slice();
      else if (typeof piece === "string") yield new TextEncoder().encode(piece);
      else throw new TypeError(`a piece must be a string or a Uint8Array, not ${typeof piece}`);
    }
  }
  const chunks = encoded();
  let ahead: IteratorResult<Uint8Array> | undefined = await chunks.next();
  const source: UnderlyingDefaultSource<Uint8Array> = {
    async pull(controller) {
      const next = ahead ?? (await chunks.next().catch(abandon));
      ahead = undefined;
      if (next.done) controller.close();
      else controller.enqueue(next.value);
    },
    cancel: async () => void (await chunks.return()),
  };
  const headers = withDefaults(init.headers, { "content-type": "text/plain; charset=utf-8" });
  // With any room to read ahead, the wait for the next piece would hold back the one before it.
  return new Response(new ReadableStream(source, { highWaterMark: 0 }), { ...init, headers });
}

export function withDefaults(
  given: HeadersInit | undefined,
  defaults: Record<string, string>,
): Headers {
  const headers = new Headers(given);
  for (const [name, value] of Object.entries(defaults))
    if (!headers.has(name)) headers.set(name, value);
  return headers;
}

/** The engine would end the body of a failed stream as if it were complete. */
function abandon(error: unknown): never {
  log(error);
  exit({ tag: "err", val: undefined });
  throw error;
}
