/** JSON Schemas, written out or made by a library such as zod. */

import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { InvalidInputError } from "./errors.js";

export type JsonSchema = { readonly [keyword: string]: unknown; readonly "~standard"?: never };

/** A JSON Schema, or a Standard Schema that can give one, as those of zod 4.2 and later can. */
export type Schema<T = unknown> =
  (StandardSchemaV1<unknown, T> & StandardJSONSchemaV1<unknown, T>) | JsonSchema;

/** What the model is held to. */
export function jsonSchema(schema: Schema): JsonSchema {
  if (Object(schema) !== schema) {
    throw new InvalidInputError("a schema must be an object: a JSON Schema, or one of zod's");
  }
  const standard = schema["~standard"];
  // zod also marks the JSON Schemas that it makes, with a property that is not listed.
  if (!standard || Object.hasOwn(schema, "$schema")) return schema as JsonSchema;
  if (!standard.jsonSchema) {
    throw new InvalidInputError(
      `this ${standard.vendor} schema cannot give a JSON Schema; use zod 4.2 or later, or convert it`,
    );
  }
  const { $schema, ...converted } = standard.jsonSchema.input({ target: "draft-2020-12" });
  return closed(converted) as JsonSchema;
}

/** Passes what the model wrote through the schema's own checks and transforms, if it has any. */
export async function validated<T>(schema: Schema<T>, value: unknown, what: string): Promise<T> {
  const result = await schema["~standard"]?.validate(value);
  if (!result) return value as T;
  if (!result.issues) return result.value;
  const faults = result.issues.map(({ path = [], message }) => {
    const keys = path.map((step) => String(typeof step === "object" ? step.key : step));
    return keys.length ? `${keys.join(".")}: ${message}` : message;
  });
  throw new InvalidInputError(`${what} did not pass the schema's checks (${faults.join("; ")})`, {
    cause: result.issues,
  });
}

/** A library accepts keys that it will strip, and a model that may invent keys does. */
function closed(schema: unknown): unknown {
  if (Array.isArray(schema)) return schema.map(closed);
  if (typeof schema !== "object" || schema === null) return schema;
  const result: Record<string, unknown> = { ...schema };
  for (const keyword of ["items", "prefixItems", "additionalProperties", "anyOf", "oneOf"]) {
    if (keyword in result) result[keyword] = closed(result[keyword]);
  }
  for (const keyword of ["properties", "$defs"]) {
    if (!result[keyword]) continue;
    const named = Object.entries(result[keyword]);
    result[keyword] = Object.fromEntries(named.map(([name, each]) => [name, closed(each)]));
  }
  if (result["properties"]) result["additionalProperties"] ??= false;
  return result;
}
