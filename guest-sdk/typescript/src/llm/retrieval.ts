/** Embeddings and reranking. */

import * as host from "wasmllm:llm/retrieval@0.1.0";
import { callHost } from "./errors.js";
import { type Usage, usageOf } from "./results.js";
import * as values from "./values.js";

export interface Embeddings {
  /** One vector for each text. They are views of `packed`. */
  embeddings: Float32Array[];
  /** All the vectors end to end, as little-endian float32. */
  packed: Uint8Array;
  dimensions: number;
  usage: Usage;
  /** The positions of the texts that were cut to the model's length. */
  truncated: number[];
}

export interface Ranked {
  /** The document's position as it was given. */
  index: number;
  document: string;
  score: number;
}

export interface Ranking {
  /** Most relevant first. */
  results: Ranked[];
  usage: Usage;
  /** The positions of the documents that were cut to the model's length. */
  truncated: number[];
}

/** A vector for each text. One call with many texts is far faster than many calls. */
export async function generateEmbeddings(
  model: string,
  texts: string | Iterable<string>,
): Promise<Embeddings> {
  return embedNow(model, texts);
}

export function embedNow(model: string, texts: string | Iterable<string>): Embeddings {
  const listed = values.texts(texts, "texts");
  using result = callHost(() => host.embed(values.text(model, "model"), listed));
  const [packed, dimensions] = [Uint8Array.fromBase64(result.packed()), result.dimensions()];
  const numbers = new Float32Array(packed.buffer, packed.byteOffset, listed.length * dimensions);
  const embeddings = listed.map((_, at) =>
    numbers.subarray(at * dimensions, (at + 1) * dimensions),
  );
  return {
    embeddings,
    packed,
    dimensions,
    usage: usageOf(result.usage()),
    truncated: [...result.truncated()],
  };
}

/** Orders documents by their relevance to a query, with a cross-encoder. */
export async function rerank(
  model: string,
  query: string,
  documents: Iterable<string>,
): Promise<Ranking> {
  const listed = values.texts(documents, "documents");
  using result = callHost(() =>
    host.rerank(values.text(model, "model"), values.text(query, "the query"), listed),
  );
  const results = Array.from(result.scores(), (score, index) => ({
    index,
    document: listed[index]!,
    score,
  }));
  results.sort((first, second) => second.score - first.score);
  return { results, usage: usageOf(result.usage()), truncated: [...result.truncated()] };
}
