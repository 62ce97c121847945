/** SQLite databases, which outlive a request. A write is on disk once it is committed. */

export { open, SqliteError } from "./connection.js";
export type { Connection, Parameter, Row, Value } from "./connection.js";
