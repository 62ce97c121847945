// Text reaches the page only as text nodes, so markup in a prompt or an answer stays text.

import { direction, element, renderMarkdown } from "./markdown.js";

const byId = (id) => document.getElementById(id);
const [scroller, prompt] = [byId("scroller"), byId("prompt")];
const STORED = `chat ${location.pathname}`;
// The app's own words for these are meant for its operator.
const REFUSALS = {
  413: "This message has more tokens than the model can read. Shorten it and send it again.",
  429: "This app has used its allowance for now. Try again in a minute.",
  503: "The app is busy. Try again in a moment.",
  504: "The model took too long to answer. Try again.",
};

let turns = []; // Each has a question, a thought, an answer, and a note once it has ended.
let answering = null; // The AbortController of the answer that is on its way.
let following = true; // Whether the view keeps to the end, as it does until the reader scrolls up.

// Adds a turn to the page, and gives a function that brings it up to date.
function show(turn) {
  const div = (className, ...children) => element("div", { className }, children);
  const question = element("div", { className: "text", dir: direction(turn.question) }, [
    turn.question,
  ]);
  const [label, thought, answer, note] = [
    element("summary"),
    div("markdown"),
    div("text markdown"),
    div("note"),
  ];
  const folded = element("details", { className: "thought" }, [label, thought]);
  const [asked, reply] = [
    div("message user", question),
    div("message assistant", folded, answer, note),
  ];
  label.addEventListener("click", () => (following &&= !turn.note));
  byId("messages").append(asked, reply);

  function update() {
    if (!turns.includes(turn)) return [asked, reply].forEach((each) => each.remove());
    folded.hidden = !turn.thought.trim();
    label.textContent = turn.answer || turn.note ? "Thought" : "Thinking…";
    renderMarkdown(thought, turn.thought);
    renderMarkdown(answer, turn.answer);
    note.textContent = turn.note;
    note.classList.toggle("error", Boolean(turn.failed));
    reply.ariaBusy = String(!turn.note);
  }
  update();
  return update;
}

// EventSource cannot POST, so the server-sent events are read here.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let pending = "";
  for (let read; !(read = await next()).done;) {
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) yield JSON.parse(block.slice(block.indexOf("data: ") + 6));
  }
}

// Writes the answer into the last turn, and gives a line to show under it.
async function streamAnswer(turn, update, signal) {
  const exchanges = turns.flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer },
  ]);
  const messages = exchanges.slice(0, -1);
  const response = await fetch("api/chat", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ messages }),
    signal,
  }).catch(() =>
    Promise.reject(new Error("The app could not be reached, so your message was not sent.")),
  );
  if (!response.ok) throw new Error(REFUSALS[response.status] ?? (await response.text()).trim());
  const started = performance.now();
  let frame;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error);
    if (event.finish_reason)
      return summary(event, messages.length, (performance.now() - started) / 1000);
    turn.thought += event.thought ?? "";
    turn.answer += event.text ?? "";
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(update);
  }
  throw new Error("The answer was cut off. Try again.");
}

function summary({ tokens, finish_reason, messages }, sent, seconds) {
  const parts = [`${tokens} tokens`];
  if (seconds > 0.2) parts.push(`${Math.round((tokens - 1) / seconds)} a second`);
  if (finish_reason === "length") parts.push("reached the length limit");
  if (messages < sent)
    parts.push(`the first ${sent - messages} messages were left out to make room`);
  return parts.join(" · ");
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function setDraft(text) {
  if (prompt.value !== text) prompt.value = text;
  prompt.dir = direction(text);
}

// A question that got nothing back leaves the conversation, and returns to the box.
function takeBackIfUnanswered(turn) {
  if (turn !== turns.at(-1) || turn.answer || turn.thought) return false;
  turns.pop();
  setDraft(prompt.value ? `${turn.question}\n\n${prompt.value}` : turn.question);
  return true;
}

async function ask(text) {
  if (answering || !text.trim()) return;
  // Blank lines go, but the first line keeps its indentation.
  const turn = {
    question: text.replace(/^\s*\n/, "").trimEnd(),
    thought: "",
    answer: "",
    note: "",
  };
  if (text === prompt.value) setDraft("");
  byId("problem").textContent = "";
  turns.push(turn);
  following = true;
  const update = show(turn);
  setAnswering(new AbortController());
  try {
    turn.note = await streamAnswer(turn, update, answering.signal);
  } catch (error) {
    turn.failed = !answering.signal.aborted;
    turn.note = turn.failed ? error.message || "The app failed. Try again." : "Stopped";
    if (takeBackIfUnanswered(turn) && turn.failed) byId("problem").textContent = turn.note;
  }
  update();
  setAnswering(null);
  save();
  // The button that had the focus has just been hidden.
  if (document.activeElement.matches("body, button") && getSelection().isCollapsed) prompt.focus();
}

// For this tab alone, so that two tabs are two conversations.
function save() {
  try {
    sessionStorage.setItem(STORED, JSON.stringify({ turns, draft: prompt.value }));
  } catch {
    // Storage is full or forbidden, and the chat goes on without it.
  }
}

function restore() {
  try {
    const stored = JSON.parse(sessionStorage.getItem(STORED)) ?? { turns: [], draft: "" };
    turns = stored.turns;
    setDraft(stored.draft);
    const last = turns.at(-1);
    if (last && !last.note && !takeBackIfUnanswered(last)) last.note = "Stopped";
    turns.forEach(show);
  } catch {
    turns = [];
    byId("messages").replaceChildren();
  }
}

let scrolledTo = 0;
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= scrolledTo);
  scrolledTo = scroller.scrollTop;
});
// The answer grows, and a growing draft or a phone's keyboard shrinks the view.
const resizing = new ResizeObserver(() => {
  if (!following) return;
  scroller.scrollTop = scroller.scrollHeight;
  scrolledTo = scroller.scrollTop;
});
resizing.observe(scroller);
resizing.observe(byId("messages"));

// Send and Stop take each other's place, so a double click would press both.
byId("composer").addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches("button")) event.preventDefault();
  else if (event.target === byId("stop")) answering?.abort();
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  ask(prompt.value);
});
prompt.addEventListener("input", () => setDraft(prompt.value));
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(prompt.value);
});
byId("clear").addEventListener("click", () => {
  answering?.abort();
  turns = [];
  byId("messages").replaceChildren();
  byId("problem").textContent = "";
  prompt.focus();
});
for (const suggestion of byId("suggestions").children) {
  suggestion.addEventListener("click", () => ask(suggestion.textContent));
}
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // A phone may discard a tab with no other sign.
restore();
