#!/usr/bin/env node
// Generates the host's types from WIT, and builds an app into a component.

import { mkdir, rename, rm, writeFile } from "node:fs/promises";
import { dirname, join, parse as parsePath } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";

const USAGE = `Usage:
  wasmllm-sdk types                     Generate the types that tsc needs to check the SDK
  wasmllm-sdk build SOURCE [-o OUTPUT]  Build SOURCE into a component, by default beside it`;
const WIT = fileURLToPath(new URL("../wit", import.meta.url));
const GENERATED = fileURLToPath(new URL("../generated", import.meta.url));

async function generateTypes() {
  const { types } = await import("@bytecodealliance/jco");
  const files = await types(WIT, { name: "host", guest: true, outDir: "." });
  await rm(GENERATED, { recursive: true, force: true });
  for (const [name, content] of Object.entries(files)) await write(join(GENERATED, name), content);
}

async function build(source, output) {
  const script = await spellOutProperties(await bundle(source));
  // A stack trace in the host's log gives lines of this file.
  const sourceName = "bundle.js";
  await write(join(dirname(output), "build", sourceName), script);
  // Part of componentize-js is WebAssembly, which sees only the folders that this shim opens.
  (await import("@bytecodealliance/preview2-shim/filesystem"))._addPreopen("/wit", WIT);
  const { componentize } = await import("@bytecodealliance/componentize-js");
  // Given as text, since the path of a file could hold no space.
  const { component } = await componentize(script, { sourceName, witPath: "/wit" });
  await write(`${output}.partial`, component);
  await rename(`${output}.partial`, output);
  console.error(`Built ${output}`);
}

async function bundle(source) {
  const esbuild = await import("esbuild");
  const { outputFiles } = await esbuild.build({
    entryPoints: [source],
    bundle: true,
    write: false,
    format: "esm",
    target: "es2023",
    conditions: ["worker", "module"],
    external: ["wasmllm:*", "wasi:*", "spin:*", "fermyon:*"],
    logLevel: "silent",
  });
  return outputFiles[0].text;
}

/** The engine has no Unicode tables, and so would refuse a pattern such as /\p{L}/u. */
async function spellOutProperties(script) {
  if (!/\\p\{/i.test(script)) return script;
  const [{ parse }, { default: rewrite }] = await Promise.all([
    import("acorn"),
    import("regexpu-core"),
  ]);
  const tokens = [];
  parse(script, { ecmaVersion: "latest", sourceType: "module", onToken: tokens });
  for (const { type, value, start, end } of tokens.reverse()) {
    if (type.label !== "regexp" || !/\\p\{/i.test(value.pattern)) continue;
    const pattern = rewrite(value.pattern, value.flags, { unicodePropertyEscapes: "transform" });
    script = `${script.slice(0, start)}/${pattern}/${value.flags}${script.slice(end)}`;
  }
  return script;
}

async function write(path, content) {
  await mkdir(dirname(path), { recursive: true });
  await writeFile(path, content);
}

try {
  const options = { output: { type: "string", short: "o" }, help: { type: "boolean", short: "h" } };
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  const [command, ...sources] = positionals;
  if (values.help) {
    console.log(USAGE);
  } else if (command === "types" && sources.length === 0) {
    await generateTypes();
  } else if (command === "build" && sources.length === 1) {
    const { dir, name } = parsePath(sources[0]);
    await build(sources[0], values.output ?? join(dir, `${name}.wasm`));
  } else {
    throw new Error(`that is not a command\n${USAGE}`);
  }
} catch (error) {
  console.error(`error: ${error.message ?? error}`);
  process.exitCode = 1;
}
