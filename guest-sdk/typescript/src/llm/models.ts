/** The granted models and their tokenizers. */

import * as host from "wasmllm:llm/models@0.1.0";
import { callHost } from "./errors.js";
import { type Prompt, Prompts } from "./prompts.js";
import { text, tokenIds } from "./values.js";

/** The names granted to this guest. */
export function models(): string[] {
  return [...host.granted()];
}

/** The ids that the model would read for this text or these messages. */
export async function tokenize(model: string, prompt: Prompt): Promise<number[]> {
  using prompts = new Prompts();
  return [...callHost(() => host.tokenize(text(model, "model"), prompts.of(prompt)))];
}

/** How many tokens the model would read for this text or these messages. */
export async function countTokens(model: string, prompt: Prompt): Promise<number> {
  using prompts = new Prompts();
  return callHost(() => host.countTokens(text(model, "model"), prompts.of(prompt)));
}

/** The text of these ids, without special tokens. */
export async function detokenize(model: string, tokens: Iterable<number>): Promise<string> {
  return callHost(() => host.detokenize(text(model, "model"), tokenIds(tokens)));
}
