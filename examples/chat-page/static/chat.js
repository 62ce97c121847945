// Text reaches the page only as text nodes, so markup in a prompt or an answer stays text.

const byId = (id) => document.getElementById(id);
const [scroller, prompt] = [byId("scroller"), byId("prompt")];

let conversation = [];
let answering = null; // The AbortController of the answer that is on its way.

function add(parent, className, text = "") {
  const element = Object.assign(document.createElement("div"), { className, textContent: text });
  parent.append(element);
  return element;
}

// Follows the answer down, unless the reader has scrolled up.
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

// EventSource cannot POST, so the server-sent events are read here.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) yield JSON.parse(block.slice(block.indexOf("data: ") + 6));
  }
}

// Writes the answer into `body`, and returns a line to show under it.
async function streamAnswer(messages, body, signal) {
  const response = await fetch("api/chat", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ messages }),
    signal,
  });
  if (!response.ok) throw new Error((await response.text()).trim());
  const started = performance.now();
  for await (const event of events(response)) {
    if (event.usage) return summary(event, (performance.now() - started) / 1000);
    following(() => body.append(event.text));
  }
  throw new Error("The answer was cut off.");
}

function summary({ usage, finish_reason }, seconds) {
  const tokens = usage.generated_token_count;
  const parts = [`${tokens} tokens`];
  if (seconds > 0.2) parts.push(`${Math.round((tokens - 1) / seconds)} a second`);
  if (finish_reason === "length") parts.push("reached the length limit");
  return parts.join(" · ");
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function ask(content) {
  if (answering || !content.trim()) return;
  const [turns, question] = [conversation, { role: "user", content: content.trim() }];
  prompt.value = "";
  add(add(byId("messages"), "message user"), "text", question.content);
  const reply = add(byId("messages"), "message assistant");
  const body = add(reply, "text");
  reply.ariaBusy = "true";
  scroller.scrollTop = scroller.scrollHeight;
  setAnswering(new AbortController());

  let note;
  try {
    note = ["note", await streamAnswer([...turns, question], body, answering.signal)];
  } catch (error) {
    const lost = error instanceof TypeError ? "The connection to the app was lost." : error.message;
    note = error.name === "AbortError" ? ["note", "Stopped"] : ["note error", lost];
  }
  if (body.textContent) turns.push(question, { role: "assistant", content: body.textContent });
  following(() => add(reply, ...note));
  reply.ariaBusy = "false";
  setAnswering(null);
  prompt.focus();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  ask(prompt.value);
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(prompt.value);
});
byId("stop").addEventListener("click", () => answering?.abort());
byId("clear").addEventListener("click", () => {
  answering?.abort();
  conversation = [];
  byId("messages").replaceChildren();
  prompt.focus();
});
for (const suggestion of byId("suggestions").children) {
  suggestion.addEventListener("click", () => ask(suggestion.textContent));
}
