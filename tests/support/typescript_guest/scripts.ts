// Runs the JavaScript that is posted under /script, so that one build serves every test.

import { Hono } from "hono";
import { streamSSE } from "hono/streaming";
import * as sdk from "wasmllm-sdk";
import * as z from "zod";

/** What only the build can handle: `using`, and a Unicode property. */
const built = {
  letters: /^\p{L}+$/u,
  within<T extends Disposable>(resource: T): T {
    using held = resource;
    return held;
  },
};

async function failure(work: () => unknown) {
  try {
    await work();
  } catch (error) {
    return error instanceof Error ? [error.name, error.message] : ["not an Error", String(error)];
  }
  return null;
}

export function withScripts(app: sdk.http.Handler): { fetch: sdk.http.Handler } {
  return {
    async fetch(request) {
      if (!new URL(request.url).pathname.startsWith("/script")) return app(request);
      const scope = { ...sdk, Hono, streamSSE, z, request, built, failure };
      const source = `return (async () => {${await request.text()}})()`;
      const result = await new Function(...Object.keys(scope), source)(...Object.values(scope));
      return result instanceof Response ? result : Response.json(result ?? null);
    },
  };
}
