/** The parts of a conversation. All are plain data, which can be stored as JSON and passed back. */

export interface Image {
  /** A PNG, JPEG, WebP or GIF file, in base64. */
  image: string;
}

export interface ToolCall {
  id: string;
  name: string;
  arguments: Record<string, unknown>;
}

export interface Message {
  role: "system" | "user" | "assistant" | "tool" | (string & {});
  content: string | readonly (string | Image)[];
  /** What the assistant thought first. The model's template may leave it out. */
  thought?: string;
  toolCalls?: readonly ToolCall[];
  /** The call that this message holds the result of. */
  toolCallId?: string;
}

export function system(text: string): Message {
  return { role: "system", content: text };
}

export function user(...content: (string | Image)[]): Message {
  const [first] = content;
  return {
    role: "user",
    content: content.length === 1 && typeof first === "string" ? first : content,
  };
}

export function assistant(text: string): Message {
  return { role: "assistant", content: text };
}

/** From the bytes of a PNG, JPEG, WebP or GIF file. */
export function image(file: Uint8Array | ArrayBuffer): Image {
  return { image: new Uint8Array(file).toBase64() };
}
