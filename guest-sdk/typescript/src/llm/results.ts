/** What a generation gives, piece by piece or whole. */

import type * as host from "wasmllm:llm/generation@0.1.0";
import { callHost } from "./errors.js";
import type { Message, ToolCall } from "./messages.js";

/** `length` means that the token limit or the model's context cut the text short. */
export type FinishReason = "stop" | "length" | "tool_calls" | "cancelled" | "error";

export interface Usage {
  promptTokenCount: number;
  generatedTokenCount: number;
  /** How many of the generated tokens were thought. */
  reasoningTokenCount: number;
}

export interface Token {
  id: number;
  /** Not always whole UTF-8 characters. */
  data: Uint8Array;
  text: string;
  /** Under the model, before any sampling option. */
  logprob: number;
  /** For a generated token, the likeliest ones at its place. */
  alternatives: Token[];
}

/** A chat's answer comes in this order, and any of the three may be missing. */
export type Piece =
  | { type: "thought"; text: string }
  | { type: "text"; text: string }
  /** `index` counts the answer's calls from 0, and `arguments` is the next part of this one's JSON. */
  | { type: "toolCall"; index: number; id: string; name: string; arguments: string };

export interface Completion {
  text: string;
  /** What a thinking model wrote before its answer. */
  thought: string;
  toolCalls: ToolCall[];
  /** This answer, to add to the conversation. */
  message: Message;
  finishReason: FinishReason;
  usage: Usage;
  tokens: number[];
  /** Empty unless the option `logprobs` was given. */
  logprobs: Token[];
}

/** Text as it is made. Leaving a `for await` loop or a `using` block stops the model. */
export class Stream implements AsyncIterable<string>, Disposable {
  readonly #generation: host.Generation;
  readonly #logprobs: Token[] = [];
  #text = "";
  #thought = "";
  #completion: Completion | undefined;
  #failure: unknown;

  constructor(generation: host.Generation) {
    this.#generation = generation;
  }

  /** The text alone. */
  async *[Symbol.asyncIterator](): AsyncGenerator<string, void, undefined> {
    for await (const piece of this.pieces()) if (piece.type === "text") yield piece.text;
  }

  /** The thought and the tool calls too. */
  async *pieces(): AsyncGenerator<Piece, void, undefined> {
    try {
      for (let piece; (piece = await this.#read((generation) => generation.nextPiece()));) {
        if (piece.tag === "text") this.#text += piece.val;
        if (piece.tag === "thought") this.#thought += piece.val;
        yield piece.tag === "tool-call"
          ? { type: "toolCall", ...piece.val }
          : { type: piece.tag, text: piece.val };
      }
    } finally {
      this.close();
    }
  }

  /** Undefined until the stream has ended or been closed. */
  get finishReason(): FinishReason | undefined {
    return this.#completion?.finishReason;
  }

  /** Undefined until the stream has ended or been closed. */
  get usage(): Usage | undefined {
    return this.#completion?.usage;
  }

  /** Those of the tokens so far, if the option `logprobs` was given. */
  get logprobs(): Token[] {
    for (const { token, alternatives } of this.#completion ? [] : this.#generation.takeLogprobs()) {
      this.#logprobs.push({ ...tokenOf(token), alternatives: Array.from(alternatives, tokenOf) });
    }
    return this.#logprobs;
  }

  /** Waits for the end, and gives everything, including what was already read. */
  async result(): Promise<Completion> {
    await this.#read((generation) => (this.#text += generation.rest()));
    return this.close();
  }

  /** Stops the model if it still runs, and gives what was read. */
  close(): Completion {
    if (this.#completion) return this.#completion;
    using generation = this.#generation;
    generation.cancel();
    const [text, thought] = [this.#text, this.#thought + generation.takeThought()];
    const toolCalls = Array.from(generation.toolCalls(), (call) => ({
      ...call,
      arguments: JSON.parse(call.arguments),
    }));
    const reason = generation.finishReason()!;
    return (this.#completion = {
      text,
      thought,
      toolCalls,
      message: {
        role: "assistant",
        content: text,
        ...(thought ? { thought } : {}),
        ...(toolCalls.length ? { toolCalls } : {}),
      },
      finishReason: reason === "tool-calls" ? "tool_calls" : reason,
      usage: usageOf(generation.usage()!, generation.reasoningTokenCount()),
      tokens: [...generation.takeTokens()],
      logprobs: this.logprobs,
    });
  }

  [Symbol.dispose](): void {
    this.close();
  }

  async #read<T>(read: (generation: host.Generation) => T): Promise<T | undefined> {
    // A read blocks the guest. First the caller may start more generations, to run as one batch,
    // and the engine may send the last piece to the client, which takes it two turns of its loop.
    for (let turn = 0; turn < 2; turn++) await new Promise((resume) => setTimeout(resume));
    if (this.#failure) throw this.#failure;
    try {
      return this.#completion ? undefined : callHost(() => read(this.#generation));
    } catch (error) {
      this.#failure = error;
      this.close();
      throw error;
    }
  }
}

export function tokenOf({ id, data, logprob }: host.Token): Token {
  const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(data);
  return { id, data: new Uint8Array(data), text, logprob, alternatives: [] };
}

export function usageOf(usage: host.Usage, reasoningTokenCount = 0): Usage {
  return { ...usage, reasoningTokenCount };
}
