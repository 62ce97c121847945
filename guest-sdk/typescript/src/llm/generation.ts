/** Completion, chat and structured output. */

import { generate, type Prompt as HostPrompt } from "wasmllm:llm/generation@0.1.0";
import { callHost, TooLongError } from "./errors.js";
import type { Message } from "./messages.js";
import { type Options, withOptions } from "./options.js";
import { type ChatOptions, type Prompt, Prompts } from "./prompts.js";
import { type Completion, Stream } from "./results.js";
import { type Schema, validated } from "./schema.js";
import { text } from "./values.js";

/** Continues a prompt. The result's text is the continuation alone. */
export async function infer(
  model: string,
  prompt: Prompt,
  options: Options = {},
): Promise<Completion> {
  return stream(model, prompt, options).result();
}

/** Starts to continue a prompt. Streams that are open together run as one batch. */
export function stream(model: string, prompt: Prompt, options: Options = {}): Stream {
  using prompts = new Prompts();
  return callHost(() => start(model, prompts.of(prompt), options));
}

/** Answers a conversation, through the model's own template. A string is one user message. */
export async function chat(
  model: string,
  messages: string | readonly Message[],
  options: ChatOptions = {},
): Promise<Completion> {
  return streamChat(model, messages, options).result();
}

/** Starts to answer a conversation. */
export function streamChat(
  model: string,
  messages: string | readonly Message[],
  options: ChatOptions = {},
): Stream {
  using prompts = new Prompts();
  return callHost(() => start(model, ...prompts.chat(messages, options)));
}

/**
 * Answers with a value that fits `schema`.
 *
 * The model cannot write anything else, but it does not see the schema: say what you want.
 */
export async function extract<T = unknown>(
  model: string,
  messages: string | readonly Message[],
  schema: Schema<T>,
  options: Omit<ChatOptions, "jsonSchema" | "regex" | "choices" | "tools" | "toolChoice"> = {},
): Promise<T> {
  const answer = await chat(model, messages, { ...options, jsonSchema: schema });
  if (answer.finishReason === "length") {
    throw new TooLongError(
      `the answer was cut short after ${answer.usage.generatedTokenCount} tokens; ` +
        "raise maxTokens, or bound the strings and arrays in the schema",
    );
  }
  return validated(schema, JSON.parse(answer.text), "the answer");
}

function start(model: string, prompt: HostPrompt, options: Options): Stream {
  return new Stream(withOptions(options, (built) => generate(text(model, "model"), prompt, built)));
}
