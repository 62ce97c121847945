/** Decoding that the guest programs. */

import * as host from "wasmllm:llm/contexts@0.1.0";
import { Handle } from "../host.js";
import { callHost, InvalidInputError } from "./errors.js";
import { type Options, withOptions } from "./options.js";
import { type Prompt, Prompts } from "./prompts.js";
import { type Completion, Stream, type Token, tokenOf } from "./results.js";
import { text, tokenIds, unsigned } from "./values.js";

let resourceOf: (context: Context) => host.Context;

/** A sequence of tokens whose attention state the host keeps. A call that fails changes nothing. */
export class Context implements Disposable {
  readonly model: string;
  readonly #context: Handle<host.Context>;

  static {
    resourceOf = (context) => context.#context.open;
  }

  private constructor(model: string, resource: host.Context) {
    const closed = () => new InvalidInputError("the context has been closed; open or fork another");
    this.model = model;
    this.#context = new Handle(resource, closed);
  }

  static async open(model: string, prompt?: Prompt): Promise<Context> {
    const context = new Context(
      model,
      callHost(() => host.Context.open(text(model, "model"))),
    );
    try {
      if (prompt !== undefined) await context.append(prompt);
    } catch (error) {
      context.close();
      throw error;
    }
    return context;
  }

  get length(): number {
    return this.#context.open.length();
  }

  get tokens(): number[] {
    return [...this.#context.open.tokens()];
  }

  /** The ids with which the model ends a text. */
  async endTokens(): Promise<Set<number>> {
    return new Set(callHost(() => this.#context.open.endTokens()));
  }

  /**
   * Appends text, messages, token ids or one id.
   *
   * The first text is read as a prompt; in later text, special tokens stay text. Messages close
   * the assistant's turn, if there are tokens before them, and open a new one.
   */
  async append(more: Prompt | number): Promise<void> {
    using prompts = new Prompts();
    callHost(() => this.#context.open.append(prompts.of(typeof more === "number" ? [more] : more)));
  }

  /** A copy that shares this context's attention state. */
  fork(): Context {
    return new Context(
      this.model,
      callHost(() => this.#context.open.fork()),
    );
  }

  /** Rolls back to the first `length` tokens. */
  truncate(length: number): void {
    callHost(() => this.#context.open.truncate(unsigned(length, "length")));
  }

  /** The likeliest next tokens, best first. */
  async candidates(count = 1): Promise<Token[]> {
    const found = callHost(() => this.#context.open.candidates(unsigned(count, "count")));
    return Array.from(found, tokenOf);
  }

  /** The log-probability of each continuation. Appends nothing. */
  async score(continuations: readonly Prompt[]): Promise<number[]> {
    return (await this.scoreTokens(continuations)).map((each) =>
      each.reduce((sum, one) => sum + one, 0),
    );
  }

  /** For each continuation, the log-probability of each of its tokens. */
  async scoreTokens(continuations: readonly Prompt[]): Promise<number[][]> {
    using prompts = new Prompts();
    const scores = callHost(() =>
      this.#context.open.score(continuations.map((each) => prompts.of(each))),
    );
    return Array.from(scores, (logprobs) => [...logprobs]);
  }

  /** Hands over to the host's loop, and appends what it generates. */
  async infer(options: Options = {}): Promise<Completion> {
    return this.stream(options).result();
  }

  /** Likewise, as a stream. Until it ends, nothing else may change this context. */
  stream(options: Options = {}): Stream {
    return new Stream(
      callHost(() => withOptions(options, (built) => this.#context.open.generate(built))),
    );
  }

  close(): void {
    this.#context.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}

/**
 * Appends tokens to several contexts of one model, runs them as one batch, and gives the likeliest
 * next tokens of each.
 */
export async function advance(
  steps: Iterable<readonly [Context, number | readonly number[]]>,
  candidates = 1,
): Promise<Token[][]> {
  const batch = Array.from(steps, ([context, ids]) => ({
    context: resourceOf(context),
    tokens: tokenIds(typeof ids === "number" ? [ids] : ids),
  }));
  const found = callHost(() => host.advance(batch, unsigned(candidates, "candidates")));
  return Array.from(found, (each) => Array.from(each, tokenOf));
}
