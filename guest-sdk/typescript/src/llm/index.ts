/**
 * Language models: completion, chat, embeddings, and decoding that you program.
 *
 * A model is named as in the host's runtime config, and must have been granted to the guest.
 */

export { advance, Context } from "./contexts.js";
export {
  DeniedError,
  InvalidInputError,
  LlmError,
  OverloadedError,
  QuotaError,
  TimedOutError,
  TooLongError,
  UnknownModelError,
  UnsupportedError,
} from "./errors.js";
export { chat, extract, infer, stream, streamChat } from "./generation.js";
export { assistant, image, system, user } from "./messages.js";
export type { Image, Message, ToolCall } from "./messages.js";
export { countTokens, detokenize, models, tokenize } from "./models.js";
export type { Options } from "./options.js";
export type { ChatOptions, Prompt } from "./prompts.js";
export type { Completion, FinishReason, Piece, Stream, Token, Usage } from "./results.js";
export { generateEmbeddings, rerank } from "./retrieval.js";
export type { Embeddings, Ranked, Ranking } from "./retrieval.js";
export { jsonSchema } from "./schema.js";
export type { JsonSchema, Schema } from "./schema.js";
export { callTool, tool } from "./tools.js";
export type { Tool } from "./tools.js";
