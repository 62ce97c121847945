// A Spin app that knows nothing of wasmllm.
//
//   wasmllm up --build
//   curl localhost:3000/tickets -d 'I was charged twice this month'

import * as llm from "@spinframework/spin-llm";

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);

async function nearestTeam(ticket) {
  const teams = await (await fetch("http://self.alt/teams")).json();
  const texts = [ticket, ...Object.values(teams)];
  const [wanted, ...topics] = llm.generateEmbeddings("all-minilm-l6-v2", texts).embeddings;
  const scores = topics.map((topic) => dot(wanted, topic));
  return Object.keys(teams)[scores.indexOf(Math.max(...scores))];
}

async function handle(request) {
  const ticket = (await request.text()).trim();
  if (!ticket) return new Response("Send the ticket as the body of a POST.\n", { status: 400 });
  const prompt = `A customer wrote: ${ticket}\n\nReply to the customer in one kind sentence.`;
  const { text, usage } = llm.infer("llama2-chat", prompt, { maxTokens: 40, temperature: 0 });
  return Response.json({ team: await nearestTeam(ticket), reply: text, usage });
}

addEventListener("fetch", (event) => event.respondWith(handle(event.request)));
