/** Prompts as the host takes them. */

import * as host from "wasmllm:llm/types@0.1.0";
import { InvalidInputError } from "./errors.js";
import { type Message, user } from "./messages.js";
import type { Options } from "./options.js";
import { jsonSchema } from "./schema.js";
import type { Tool } from "./tools.js";
import { items, text, tokenIds } from "./values.js";

/** Text, token ids, or messages for the model's chat template. */
export type Prompt = string | readonly number[] | Uint32Array | readonly Message[];

export interface ChatOptions extends Options {
  tools?: readonly Tool[];
  /** Default: auto. To force one tool, offer it alone and require a call. */
  toolChoice?: "auto" | "required" | "none";
  /** Default: true. False ends the answer with its first call. */
  parallelToolCalls?: boolean;
  /** Whether a model that can think does. Default: the host's setting, or else the model's own. */
  thinking?: boolean;
  /** More variables for the model's template. */
  templateArguments?: Readonly<Record<string, unknown>>;
  /** The last message is the assistant's, and the answer is the rest of it. */
  continueFinalMessage?: boolean;
}

const MESSAGE_KEYS = ["role", "content", "thought", "toolCalls", "toolCallId"];
const NO_ARGUMENTS = { type: "object", properties: {}, additionalProperties: false };

/** Makes prompts for the host, and frees the chats among them when it is disposed of. */
export class Prompts implements Disposable {
  readonly #chats: host.Chat[] = [];

  of(prompt: Prompt): host.Prompt {
    if (typeof prompt === "string") return { tag: "text", val: prompt };
    const listed = items<number | Message>(prompt, "a prompt that is not a string");
    if (typeof listed[0] !== "object") return { tag: "tokens", val: tokenIds(listed) };
    return this.chat(listed as Message[], {})[0];
  }

  /** Also gives the options that are not the chat's own. */
  chat(messages: string | readonly Message[], options: ChatOptions): [host.Prompt, Options] {
    const {
      tools,
      toolChoice,
      parallelToolCalls,
      thinking,
      templateArguments,
      continueFinalMessage,
      ...rest
    } = options;
    const chat = new host.Chat();
    this.#chats.push(chat);
    for (const message of typeof messages === "string"
      ? [user(messages)]
      : items(messages, "messages")) {
      addMessage(chat, message);
    }
    addTools(chat, items(tools ?? [], "tools"), toolChoice ?? "auto");
    if (parallelToolCalls != null) chat.setParallelToolCalls(parallelToolCalls);
    if (thinking != null) chat.setThinking(thinking);
    if (templateArguments != null) chat.setTemplateArguments(JSON.stringify(templateArguments));
    if (continueFinalMessage != null) chat.setContinueFinalMessage(continueFinalMessage);
    return [{ tag: "chat", val: chat }, rest];
  }

  [Symbol.dispose](): void {
    for (const chat of this.#chats.splice(0)) chat[Symbol.dispose]();
  }
}

function addMessage(chat: host.Chat, message: Message): void {
  // A key such as `tool_calls` would otherwise be left out in silence.
  if (
    Object(message) !== message ||
    Object.keys(message).some((key) => !MESSAGE_KEYS.includes(key))
  ) {
    throw new InvalidInputError(
      `each message must be an object with no keys but ${MESSAGE_KEYS.join(", ")}`,
    );
  }
  const { role, content, thought, toolCalls, toolCallId } = message;
  if (toolCallId == null) chat.addMessage(text(role, "a message's role"));
  else chat.addToolResult(text(toolCallId, "a tool call's id"));
  if (thought) chat.addThought(text(thought, "a message's thought"));
  for (const part of Array.isArray(content) ? content : [content]) {
    if (typeof part?.image === "string") chat.addImage(part.image);
    else chat.addText(text(part, "a message's content"));
  }
  for (const call of items(toolCalls ?? [], "toolCalls")) {
    chat.addToolCall({
      id: text(call.id, "a tool call's id"),
      name: text(call.name, "a tool call's name"),
      arguments: JSON.stringify(call.arguments ?? {}),
    });
  }
}

function addTools(chat: host.Chat, tools: Tool[], choice: host.ToolChoice): void {
  if (!["auto", "required", "none"].includes(choice)) {
    throw new InvalidInputError('toolChoice must be "auto", "required" or "none"');
  }
  if (choice === "required" && !tools.length) {
    throw new InvalidInputError('toolChoice is "required", but no tools are offered');
  }
  for (const { name, description = "", parameters = NO_ARGUMENTS, strict } of tools) {
    chat[strict ? "addStrictTool" : "addTool"](
      text(name, "a tool's name"),
      text(description, "a tool's description"),
      JSON.stringify(jsonSchema(parameters)),
    );
  }
  if (tools.length) chat.setToolChoice(choice);
}
