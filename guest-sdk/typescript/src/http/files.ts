/** The files that the manifest mounts. */

import { getDirectories } from "wasi:filesystem/preopens@0.2.6";
import type { Descriptor } from "wasi:filesystem/types@0.2.6";
import { translating } from "../host.js";
import { decoded, HttpError } from "./handler.js";
import { streamResponse, withDefaults } from "./streams.js";

const CHUNK_BYTES = 64n << 10n;
const EXTENSIONS = {
  "text/html": "html htm",
  "text/css": "css",
  "text/javascript": "js mjs",
  "text/plain": "txt",
  "text/markdown": "md",
  "text/csv": "csv",
  "application/json": "json map",
  "application/manifest+json": "webmanifest",
  "application/xml": "xml",
  "application/pdf": "pdf",
  "application/wasm": "wasm",
  "image/svg+xml": "svg",
  "image/png": "png",
  "image/jpeg": "jpg jpeg",
  "image/gif": "gif",
  "image/webp": "webp",
  "image/avif": "avif",
  "image/x-icon": "ico",
  "font/woff": "woff",
  "font/woff2": "woff2",
  "audio/mpeg": "mp3",
  "video/mp4": "mp4",
  "video/webm": "webm",
};

const lookUp = translating(() => new HttpError(404, "Not Found"));
const read = translating((code: string) => new Error(`a mounted file could not be read: ${code}`));

/**
 * A mounted file, or a folder's `index.html`. `path` is a URL's, and cannot leave `directory`.
 *
 * Throws `HttpError(404)` if there is no such file.
 */
export async function fileResponse(
  directory: string,
  path: string,
  init: ResponseInit = {},
): Promise<Response> {
  const steps = decoded(path).split("/");
  if (steps.includes("..")) throw new HttpError(404, "Not Found");
  const wanted = [".", ...directory.split("/"), ...steps].filter(Boolean).join("/");
  const [name, file] = open(wanted);
  const headers = withDefaults(init.headers, { "content-type": mediaType(name) });
  headers.set("content-length", String(read(() => file.stat()).size));
  return streamResponse(contents(file), { ...init, headers });
}

function open(path: string): [string, Descriptor] {
  // The host mounts every file in one tree, and none at all if there are no files.
  using root = getDirectories()[0]?.[0];
  for (const name of root ? [path, `${path}/index.html`] : []) {
    if (lookUp(() => root!.statAt({}, name)).type === "regular-file") {
      return [name, lookUp(() => root!.openAt({}, name, {}, { read: true }))];
    }
  }
  throw new HttpError(404, "Not Found");
}

function* contents(opened: Descriptor): Generator<Uint8Array> {
  using file = opened;
  for (let offset = 0n; ;) {
    const [chunk, ended] = read(() => file.read(CHUNK_BYTES, offset));
    if (chunk.length) yield new Uint8Array(chunk);
    if (ended) return;
    offset += BigInt(chunk.length);
  }
}

function mediaType(name: string): string {
  const extension = name.slice(name.lastIndexOf(".") + 1).toLowerCase();
  const [type = "application/octet-stream"] =
    Object.entries(EXTENSIONS).find(([, extensions]) =>
      extensions.split(" ").includes(extension),
    ) ?? [];
  return type.startsWith("text/") ? `${type}; charset=utf-8` : type;
}
