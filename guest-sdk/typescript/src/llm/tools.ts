/** Functions that a model may ask to have called. */

import { InvalidInputError } from "./errors.js";
import type { Message, ToolCall } from "./messages.js";
import { type Schema, validated } from "./schema.js";

export interface Tool<Arguments = unknown> {
  name: string;
  description?: string;
  /** Of an object. Default: no arguments. */
  parameters?: Schema<Arguments>;
  /** Refuse a schema with a keyword that cannot be enforced, rather than leave it to the model. */
  strict?: boolean;
  /** For `callTool`. A string that it gives is sent as it is, and anything else as JSON. */
  run?(input: Arguments): unknown;
}

/** Gives its argument back, having inferred the type of `run`'s input from `parameters`. */
export function tool<Arguments = Record<string, unknown>>(
  definition: Tool<Arguments>,
): Tool<Arguments> {
  return definition;
}

/** Runs the tool that the model asked for, and gives its result as the next message. */
export async function callTool(call: ToolCall, tools: readonly Tool[]): Promise<Message> {
  const found = tools.find(({ name }) => name === call.name);
  if (!found?.run)
    throw new InvalidInputError(`no tool called ${call.name} has a \`run\` function`);
  const input = await validated(found.parameters ?? {}, call.arguments, `the call of ${call.name}`);
  const result = await found.run(input);
  const content = typeof result === "string" ? result : JSON.stringify(result ?? null);
  return { role: "tool", content, toolCallId: call.id };
}
