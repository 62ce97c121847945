/** The host's errors, as `Error`s. */

import type * as host from "wasmllm:llm/types@0.1.0";
import { translating } from "../host.js";

/** A call on a model failed. Thrown as it is when no subclass fits, as for a broken model. */
export class LlmError extends Error {
  override name = "LlmError";
  /** Seconds after which the same call may succeed, where the host knows. */
  readonly retryAfter: number | undefined;

  constructor(message: string, options: ErrorOptions & { retryAfter?: number | undefined } = {}) {
    super(message, options);
    this.retryAfter = options.retryAfter;
  }
}

/** The model was not granted to this guest. */
export class DeniedError extends LlmError {
  override name = "DeniedError";
}

/** The host has no model of that name. */
export class UnknownModelError extends LlmError {
  override name = "UnknownModelError";
}

/** A prompt or an option makes no sense. */
export class InvalidInputError extends LlmError {
  override name = "InvalidInputError";
}

/** A text is over a limit, which the message states. */
export class TooLongError extends LlmError {
  override name = "TooLongError";
}

/** This model, or the server that runs it, cannot do what was asked. */
export class UnsupportedError extends LlmError {
  override name = "UnsupportedError";
}

/** The model's queue is full. Try again later. */
export class OverloadedError extends LlmError {
  override name = "OverloadedError";
}

/** The tenant or this instance has used its allowance. */
export class QuotaError extends LlmError {
  override name = "QuotaError";
}

/** The call's `timeoutSeconds` passed, or a remote server's time-out. */
export class TimedOutError extends LlmError {
  override name = "TimedOutError";
}

const BY_KIND: Record<host.ErrorKind, typeof LlmError> = {
  denied: DeniedError,
  "unknown-model": UnknownModelError,
  "invalid-input": InvalidInputError,
  "too-long": TooLongError,
  unsupported: UnsupportedError,
  overloaded: OverloadedError,
  quota: QuotaError,
  "timed-out": TimedOutError,
  runtime: LlmError,
};

export const callHost = translating((failure: host.Error) => {
  using error = failure;
  return new BY_KIND[error.kind()](error.message(), { retryAfter: error.retryAfter() });
});
