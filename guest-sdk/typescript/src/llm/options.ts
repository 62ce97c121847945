/** The options of every call that generates. */

import * as host from "wasmllm:llm/generation@0.1.0";
import { InvalidInputError } from "./errors.js";
import { jsonSchema, type Schema } from "./schema.js";
import { real, text, texts, unsigned } from "./values.js";

/** How to generate. `undefined` means the default. */
export interface Options {
  /** Default: 512. */
  maxTokens?: number;
  /** Default: 0.8. Zero always takes the likeliest token. */
  temperature?: number;
  /** Default: 40. Zero is off. */
  topK?: number;
  /** Default: 0.9. One is off. */
  topP?: number;
  minP?: number;
  /** Default: 1, which is off. */
  repeatPenalty?: number;
  /** How many of the last tokens the repeat penalty looks at. Default: 64. */
  repeatLastN?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** What to add to the logits of these token ids. */
  logitBias?: Readonly<Record<number, number>> | ReadonlyMap<number, number>;
  bannedWords?: string | readonly string[];
  seed?: number;
  stop?: string | readonly string[];
  /** From the start. After it, a read that would wait throws `TimedOutError`. */
  timeoutSeconds?: number;
  /** Report each token's log-probability, with this many of the likeliest alternatives. */
  logprobs?: number;
  /** A chat's thought is closed after this many tokens, which count toward `maxTokens` too. */
  thinkingBudget?: number;
  /** The text is JSON that fits this schema. */
  jsonSchema?: Schema;
  /** All of the text matches this. */
  regex?: string | RegExp;
  /** The text is one of these. */
  choices?: readonly string[];
}

type Setter<Value> = (built: host.Options, value: Value, name: string) => void;

const SETTERS: { [Name in keyof Options]-?: Setter<NonNullable<Options[Name]>> } = {
  maxTokens: (built, value, name) => built.setMaxTokens(unsigned(value, name)),
  temperature: (built, value, name) => built.setTemperature(real(value, name)),
  topK: (built, value, name) => built.setTopK(unsigned(value, name)),
  topP: (built, value, name) => built.setTopP(real(value, name)),
  minP: (built, value, name) => built.setMinP(real(value, name)),
  repeatPenalty: (built, value, name) => built.setRepeatPenalty(real(value, name)),
  repeatLastN: (built, value, name) => built.setRepeatLastN(unsigned(value, name)),
  presencePenalty: (built, value, name) => built.setPresencePenalty(real(value, name)),
  frequencyPenalty: (built, value, name) => built.setFrequencyPenalty(real(value, name)),
  logitBias: (built, value) => {
    const entries = value instanceof Map ? [...value] : Object.entries(value);
    built.setLogitBias(
      entries.map(([id, bias]) => [unsigned(Number(id), "a token id"), real(bias, "a bias")]),
    );
  },
  bannedWords: (built, value, name) => built.setBannedWords(texts(value, name)),
  seed: (built, value, name) =>
    built.setSeed(BigInt(unsigned(value, name, Number.MAX_SAFE_INTEGER))),
  stop: (built, value, name) => built.setStop(texts(value, name)),
  timeoutSeconds: (built, value, name) => built.setTimeout(real(value, name)),
  logprobs: (built, value, name) => built.setLogprobs(unsigned(value, name)),
  thinkingBudget: (built, value, name) => built.setThinkingBudget(unsigned(value, name)),
  jsonSchema: (built, value) => built.setJsonSchema(JSON.stringify(jsonSchema(value))),
  regex: (built, value, name) =>
    built.setRegex(value instanceof RegExp ? pattern(value) : text(value, name)),
  choices: (built, value, name) => built.setChoices(texts(value, name)),
};

/** The host's options last as long as `use` runs. */
export function withOptions<T>(options: Options, use: (built: host.Options) => T): T {
  if (
    [options.jsonSchema, options.regex, options.choices].filter((each) => each != null).length > 1
  ) {
    throw new InvalidInputError("give only one of jsonSchema, regex and choices");
  }
  using built = new host.Options();
  for (const [name, value] of Object.entries(options)) {
    if (!Object.hasOwn(SETTERS, name)) {
      throw new TypeError(
        `there is no option ${name}; the options are ${Object.keys(SETTERS).join(", ")}`,
      );
    }
    if (value != null) (SETTERS[name as keyof Options] as Setter<unknown>)(built, value, name);
  }
  return use(built);
}

/** For the host these reach beyond ASCII, and in JavaScript they do not. */
const CLASSES: Record<string, string> = {
  d: "[0-9]",
  D: "[^0-9]",
  w: "[0-9A-Za-z_]",
  W: "[^0-9A-Za-z_]",
};

function pattern({ source, ignoreCase, dotAll }: RegExp): string {
  const spelled = source.replace(/\\(.)/gs, (escape, letter) => CLASSES[letter] ?? escape);
  return `${ignoreCase ? "(?i)" : ""}${dotAll ? "(?s)" : ""}${spelled}`;
}
