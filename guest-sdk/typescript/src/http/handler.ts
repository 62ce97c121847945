/** Guests that answer requests. */

import * as llm from "../llm/errors.js";

export type Handler = (request: Request) => Response | Promise<Response>;

/** Throw it to answer with this status, and its message as the text. */
export class HttpError extends Error {
  override name = "HttpError";
  readonly status: number;

  constructor(status: number, message = `HTTP ${status}`) {
    super(message);
    this.status = status;
  }
}

const PARAMETER = "spin-path-match-";
/** `Response` refuses a body with these. */
const BODILESS = [204, 205, 304];
/** The model's errors that a client can do something about. */
const STATUSES = new Map<unknown, number>([
  [llm.InvalidInputError, 400],
  [llm.TooLongError, 413],
  [llm.QuotaError, 429],
  [llm.OverloadedError, 503],
  [llm.TimedOutError, 504],
]);

/** At a module's top level: makes a function, or an app such as Hono's, answer each request. */
export function serve(app: Handler | { fetch: Handler }): void {
  const handle: Handler = typeof app === "function" ? app : (request) => app.fetch(request);
  addEventListener("fetch", (event) => {
    const fetched = event as FetchEvent;
    fetched.respondWith(answer(handle, fetched.request));
  });
}

/** The route's `:name` parts, decoded. */
export function parameters(request: Request): Record<string, string> {
  const found: Record<string, string> = {};
  request.headers.forEach((value, name) => {
    if (name.startsWith(PARAMETER))
      found[name.slice(PARAMETER.length).replaceAll("-", "_")] = decoded(value);
  });
  return found;
}

export function decoded(path: string): string {
  try {
    return decodeURIComponent(path);
  } catch {
    throw new HttpError(400, "the path is not percent-encoded UTF-8");
  }
}

export function log(error: unknown): void {
  const hasTrace = error instanceof Error && !(error instanceof llm.LlmError);
  console.error(hasTrace ? `${error}\n${error.stack}`.trimEnd() : String(error));
}

async function answer(handle: Handler, request: Request): Promise<Response> {
  try {
    const response = await handle(request);
    if (response instanceof Response) return response;
    throw new TypeError(`a handler returns a Response, not ${typeof response}`);
  } catch (error) {
    return failure(error);
  }
}

function failure(error: unknown): Response {
  const status = error instanceof HttpError ? error.status : STATUSES.get(error?.constructor);
  if (!(error instanceof Error) || !status) {
    log(error);
    return new Response("The app failed; the host's log says why.\n", { status: 500 });
  }
  const wait = error instanceof llm.LlmError ? error.retryAfter : undefined;
  const headers: HeadersInit = wait === undefined ? {} : { "retry-after": String(Math.ceil(wait)) };
  const body = BODILESS.includes(status) ? null : `${error.message}\n`;
  return new Response(body, { status, headers });
}
