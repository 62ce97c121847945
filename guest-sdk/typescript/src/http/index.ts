/** Answering HTTP requests. `Request`, `Response` and `fetch` are the web's own. */

export { fileResponse } from "./files.js";
export { HttpError, parameters, serve } from "./handler.js";
export type { Handler } from "./handler.js";
export { Event, eventResponse, streamResponse } from "./streams.js";
