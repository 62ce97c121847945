// Never run: the build's tsc checks what the SDK infers, and what it refuses.

import { keyValue, llm, sqlite } from "wasmllm-sdk";
import * as z from "zod";

const person = await llm.extract("m", "Who?", z.object({ age: z.string().transform(Number) }));
person.age satisfies number;
// @ts-expect-error: not in the schema
person.name;
const written = await llm.extract<{ age: number }>("m", "Who?", { type: "object" });
written.age satisfies number;

const weather = llm.tool({
  name: "weather",
  parameters: z.object({ city: z.string() }),
  run: ({ city }) => city.toUpperCase(),
});
const time = llm.tool({
  name: "time",
  parameters: { type: "object" },
  run: (input) => input["zone"],
});
const reply = await llm.chat("m", [llm.user("Hi")], {
  tools: [weather, time],
  jsonSchema: z.string(),
});
for (const call of reply.toolCalls)
  (await llm.callTool(call, [weather, time])) satisfies llm.Message;

for await (const piece of llm.streamChat("m", "Hi").pieces()) {
  if (piece.type === "toolCall") piece.index satisfies number;
  else piece.text satisfies string;
}
// @ts-expect-error: Python's spelling
await llm.infer("m", "Hi", { max_tokens: 1 });
// @ts-expect-error: only a chat has tools
await llm.infer("m", "Hi", { tools: [] });

using database = sqlite.open();
(await database.execute<{ id: number }>("SELECT 1 AS id"))[0]?.id satisfies number | undefined;
// @ts-expect-error: an object needs setJson
await keyValue.open().set("key", {});
