// The chat view.

import { byId, call, element, listModels, report } from "./app.js";

const RENDER_MILLISECONDS = 250;

let history = [];
let running = null; // the AbortController of the reply that is being written

/** A reply on the page. The server formats its Markdown, and escapes any HTML in it. */
class Reply {
  content = "";
  reasoning = "";
  #thought = element("p", {});
  #fold = element("details", { className: "thought", hidden: true }, element("summary", {}, "Reasoning"), this.#thought);
  #answer = element("div", { className: "answer" });
  #rate = element("small", { className: "rate" });
  #rendering = false;
  #times = [];
  view = element("article", { className: "assistant" }, this.#fold, this.#answer, this.#rate);

  add({ choices, usage }) {
    if (usage) return this.#showRate(usage.completion_tokens);
    const [{ delta, finish_reason }] = choices;
    this.#times.push(performance.now());
    this.#showRate(this.#times.length);
    if (delta.reasoning_content) {
      this.reasoning += delta.reasoning_content;
      this.#fold.hidden = false;
      keepingToEnd(() => this.#thought.append(delta.reasoning_content));
    }
    this.content += delta.content ?? "";
    if (delta.content) this.#render();
    if (finish_reason === "length") this.view.append(element("small", {}, " · cut at the length limit"));
  }

  #showRate(tokens) {
    const seconds = (this.#times.at(-1) - this.#times[0]) / 1000;
    const rate = seconds > 0 ? ` · ${((tokens - 1) / seconds).toFixed(1)} tokens/s` : "";
    this.#rate.textContent = `${tokens} tokens${rate}`;
  }

  async #render() {
    if (this.#rendering) return;
    this.#rendering = true;
    for (let shown = ""; shown !== this.content; ) {
      shown = this.content;
      try {
        const { html } = await (await call("page/markdown", { method: "POST", body: shown })).json();
        keepingToEnd(() => (this.#answer.innerHTML = html));
        for (const link of this.#answer.querySelectorAll("a")) link.target = "_blank";
      } catch {
        keepingToEnd(() => this.#answer.replaceChildren(element("p", { className: "plain" }, shown)));
      }
      await new Promise((resolve) => setTimeout(resolve, RENDER_MILLISECONDS));
    }
    this.#rendering = false;
  }
}

/** Changes the log, and scrolls with it unless the reader has scrolled up. */
function keepingToEnd(change) {
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", read; !(read = await reader.read()).done; ) {
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server hung up before the reply had ended.");
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function send(text) {
  const chat = history;
  const question = { role: "user", content: text };
  const asked = element("article", { className: "user" }, text);
  const reply = new Reply();
  byId("log").append(asked, reply.view);
  byId("log").scrollTop = byId("log").scrollHeight;
  setRunning(new AbortController());
  try {
    if (!byId("model").value) await listModels();
    const system = byId("system").value.trim();
    const body = JSON.stringify({
      model: byId("model").value,
      messages: [...(system ? [{ role: "system", content: system }] : []), ...chat, question],
      stream: true,
      stream_options: { include_usage: true },
      reasoning_format: "deepseek",
    });
    const options = { method: "POST", headers: { "content-type": "application/json" }, body, signal: running.signal };
    const response = await call("v1/chat/completions", options);
    report(null);
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    if (error.name !== "AbortError") report(error);
  }
  setRunning(null);
  if (reply.content || reply.reasoning) {
    chat.push(question, { role: "assistant", content: reply.content, reasoning_content: reply.reasoning });
  } else {
    // Nothing came, so the question goes back to where it can be sent again.
    asked.remove();
    reply.view.remove();
    byId("message").value ||= text;
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("message").value;
  if (running || !text.trim()) return;
  byId("message").value = "";
  send(text);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  byId("log").replaceChildren();
});
