/** A filter on metadata, as a condition on the column `number`. */

import type { Parameter } from "../sqlite/connection.js";

type Scalar = string | number | boolean;
type Tests = Partial<
  Record<"$eq" | "$ne" | "$gt" | "$gte" | "$lt" | "$lte", Scalar> &
    Record<"$in" | "$nin", readonly Scalar[]>
>;

/** Such as `{ team: "billing", year: { $gte: 2024 } }`. `$and` and `$or` take lists of filters. */
export type Where = { readonly [key: string]: Scalar | Tests | readonly Where[] };

/** Keys and values are only ever parameters. */
export interface Condition {
  sql: string;
  parameters: Parameter[];
}

const RANGES = new Map(Object.entries({ $gt: ">", $gte: ">=", $lt: "<", $lte: "<=" }));

export function condition(table: string, where: unknown): Condition {
  if (!isRecord(where)) throw new TypeError("a filter must be a plain object");
  const parts = Object.entries(where).flatMap(([key, wanted]) => {
    if (key === "$and" || key === "$or") {
      return join(
        key,
        listed(key, wanted).map((each) => condition(table, each)),
      );
    }
    if (key.startsWith("$")) {
      throw new TypeError(`a filter has \`${key}\` in the place of a key, \`$and\` or \`$or\``);
    }
    const tests = isRecord(wanted) && Object.keys(wanted).length ? wanted : { $eq: wanted };
    return Object.entries(tests).map((test) => compare(table, key, ...test));
  });
  return join("$and", parts);
}

/** Whether a valid filter holds with no key tested, as one built from an empty array may. */
export function matchesAll(where: Where): boolean {
  return Object.entries(where).every(([key, wanted]) => {
    const parts = wanted as readonly Where[];
    return key === "$and" ? parts.every(matchesAll) : key === "$or" && parts.some(matchesAll);
  });
}

export function join(operator: "$and" | "$or", parts: Condition[]): Condition {
  const [word, ofNone] = operator === "$and" ? [" AND ", "1"] : [" OR ", "0"];
  const sql = parts.map((part) => part.sql).join(word) || ofNone;
  return { sql: `(${sql})`, parameters: parts.flatMap((part) => part.parameters) };
}

export function marks(count: number, mark = "?"): string {
  return Array(count).fill(mark).join(", ");
}

/** Not a `Map` or a `Date`, which have no keys and so would pass for an empty object. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === "[object Object]";
}

function compare(table: string, key: string, operator: string, operand: unknown): Condition {
  let values: Scalar[], test: string;
  if (operator === "$in" || operator === "$nin") {
    values = listed(operator, operand).map((each) => scalar(key, each));
    test = `value IN (${marks(values.length)})`;
  } else if (operator === "$eq" || operator === "$ne") {
    [values, test] = [[scalar(key, operand)], "value = ?"];
  } else if (RANGES.has(operator)) {
    // SQLite would put every text above every number.
    values = [scalar(key, operand), typeof operand === "string"];
    test = `value ${RANGES.get(operator)} ? AND (typeof(value) = 'text') = ?`;
  } else {
    throw new TypeError(`\`${operator}\` is none of $eq, $ne, $in, $nin, $gt, $gte, $lt, $lte`);
  }
  const among = operator === "$ne" || operator === "$nin" ? "NOT IN" : "IN";
  const numbers = `SELECT number FROM ${table}_fields WHERE key = ? AND ${test}`;
  return { sql: `number ${among} (${numbers})`, parameters: [key, ...values] };
}

function listed(operator: string, operand: unknown): unknown[] {
  if (Array.isArray(operand)) return operand;
  throw new TypeError(`\`${operator}\` takes an array`);
}

function scalar(key: string, value: unknown): Scalar {
  if (["string", "number", "boolean"].includes(typeof value)) return value as Scalar;
  throw new TypeError(
    `a filter compares \`${key}\` with a string, a number or a boolean; for one of several, use \`$in\``,
  );
}
