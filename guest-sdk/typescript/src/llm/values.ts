/** Checks on what goes to the host. The bindings would wrap or round a number in silence. */

import { InvalidInputError } from "./errors.js";

export function unsigned(value: unknown, name: string, limit = 2 ** 32 - 1): number {
  if (typeof value === "number" && Number.isInteger(value) && value >= 0 && value <= limit)
    return value;
  throw new InvalidInputError(
    `${name} must be a whole number from 0 to ${limit}, not ${shown(value)}`,
  );
}

export function real(value: unknown, name: string): number {
  if (typeof value === "number") return value;
  throw new InvalidInputError(`${name} must be a number, not ${shown(value)}`);
}

export function text(value: unknown, name: string): string {
  if (typeof value === "string") return value;
  throw new InvalidInputError(`${name} must be a string, not ${shown(value)}`);
}

export function items<T>(values: Iterable<T>, name: string): T[] {
  if (typeof values === "object" && values !== null && Symbol.iterator in values)
    return [...values];
  throw new InvalidInputError(`${name} must be an array, not ${shown(values)}`);
}

/** A lone string is one text, never a list of its characters. */
export function texts(values: string | Iterable<string>, name: string): string[] {
  if (typeof values === "string") return [values];
  return items(values, name).map((value) => text(value, `each of ${name}`));
}

export function tokenIds(values: Iterable<unknown>): Uint32Array {
  return Uint32Array.from(items(values, "tokens"), (value) => unsigned(value, "a token id"));
}

/** Never a string's or an object's content, which may be a user's and would reach the log. */
function shown(value: unknown): string {
  if (typeof value === "string") return "a string";
  return Object(value) === value ? "an object" : String(value);
}
