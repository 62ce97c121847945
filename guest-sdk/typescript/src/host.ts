/**
 * What the capabilities share on their way to the host.
 *
 * The bindings live in another realm, where `instanceof` fails for their arrays and errors. So each
 * is made anew before an app sees it.
 */

// Where the engine lacks the symbol, this is the one that the bindings use.
(Symbol as { dispose: symbol }).dispose ??= Symbol.for("dispose");

/** Gives a function that runs its argument, and throws the bindings' failures as ours. */
export function translating<Failure>(toError: (failure: Failure) => Error) {
  return <T>(call: () => T): T => {
    try {
      return call();
    } catch (error) {
      if (error instanceof Error || typeof error !== "object" || error === null) throw error;
      if ("payload" in error) throw toError(error.payload as Failure);
      throw "message" in error ? new TypeError(String(error.message)) : error;
    }
  };
}

/** A host's resource, which fails clearly once it is closed. The bindings would abort the guest. */
export class Handle<Resource extends Disposable> {
  #resource: Resource | undefined;
  readonly #closedError: () => Error;

  constructor(resource: Resource, closedError: () => Error) {
    this.#resource = resource;
    this.#closedError = closedError;
  }

  get open(): Resource {
    if (!this.#resource) throw this.#closedError();
    return this.#resource;
  }

  close(): void {
    this.#resource?.[Symbol.dispose]();
    this.#resource = undefined;
  }
}

/** The bindings would wrap a number that does not fit. */
export function signed(value: number | bigint, name: string): bigint {
  if (typeof value !== "bigint" && !Number.isSafeInteger(value)) {
    throw new TypeError(`${name} must be a whole number, not ${String(value)}`);
  }
  const whole = BigInt(value);
  if (BigInt.asIntN(64, whole) !== whole) throw new RangeError(`${name} does not fit in 64 bits`);
  return whole;
}
