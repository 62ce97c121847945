/** Texts that can be searched by meaning and by keyword, kept in one of the app's databases. */

export { Collection } from "./collection.js";
export type { Match, SearchOptions } from "./collection.js";
export type { Where } from "./filters.js";
export { CollectionError } from "./tables.js";
export type { Entry, Metadata } from "./writing.js";
