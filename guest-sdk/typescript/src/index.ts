/** Write WebAssembly apps for wasmllm in TypeScript. */

/// <reference path="../generated/host.d.ts" />

export * as collection from "./collection/index.js";
export * as http from "./http/index.js";
export * as keyValue from "./key-value.js";
export * as llm from "./llm/index.js";
export * as sqlite from "./sqlite/index.js";
export * as variables from "./variables.js";
