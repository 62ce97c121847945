// A spread of zod's types, each as the one argument of a tool. See `zod` in test_schemas.py.
import { readFileSync } from "node:fs";
import { z } from "zod";

const chain = z.object({
  get next() {
    return chain.nullable();
  },
});
const cat = z.object({ kind: z.literal("cat"), lives: z.int().min(0).max(9) });
const dog = z.object({ kind: z.enum(["dog", "wolf"]) });

const types = {
  string: z.string().min(2).max(5).describe("Short."),
  regex: z.string().regex(/^[A-Z]{2}-\d{3}$/),
  lookAhead: z.string().regex(/^(?!a)\w+$/),
  startsWith: z.string().startsWith("a."),
  startsAndEnds: z.string().startsWith("a").endsWith("z"),
  template: z.templateLiteral(["v", z.int(), z.enum(["px", "em"])]),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  ulid: z.ulid(),
  base64: z.base64(),
  ipv4: z.ipv4(),
  cidr: z.cidrv4(),
  date: z.iso.date(),
  time: z.iso.time(),
  dateTime: z.iso.datetime(),
  duration: z.iso.duration(),
  int: z.int(),
  number: z.number().gt(-0.5).lt(2.25),
  multiple: z.int().min(0).max(100).multipleOf(7),
  boolean: z.boolean().default(true),
  literals: z.literal(["a", 1, null]),
  nullish: z.string().nullish(),
  never: z.never().optional(),
  unknown: z.unknown(),
  json: z.json(),
  array: z.array(cat).min(1).max(2),
  tuple: z.tuple([z.boolean(), z.null()]),
  tupleWithRest: z.tuple([z.boolean()], z.int()),
  record: z.record(z.string(), z.int()),
  recordOfEnum: z.record(z.enum(["a", "b"]), z.boolean()),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  recordOfPattern: z.record(z.string().regex(/^k\d$/), z.boolean()),
  loose: z.looseObject({ a: z.int() }),
  catchall: z.object({ a: z.int() }).catchall(z.boolean()),
  union: z.union([z.string(), cat]),
  discriminated: z.discriminatedUnion("kind", [cat, dog]),
  intersection: z.intersection(z.object({ a: z.int() }), z.object({ b: z.boolean() })),
  recursive: chain,
};
const tool = (name) => z.object({ value: types[name] });

// The first is zod's own default, and the second is how Vercel's AI SDK asks.
const dialects = [{}, { target: "draft-7", io: "input" }];
const schemas = (name) => [name, dialects.map((dialect) => z.toJSONSchema(tool(name), dialect))];
const misfits = ([name, texts]) =>
  texts.filter((text) => !tool(name).safeParse(JSON.parse(text)).success).map((t) => [name, t]);

const { calls } = JSON.parse(readFileSync(0, "utf8"));
const answer = calls ? calls.flatMap(misfits) : Object.fromEntries(Object.keys(types).map(schemas));
console.log(JSON.stringify(answer));
