// Shows the chat's turns.

import { picture } from "./attachments.js";
import { byId, element, patch, show } from "./dom.js";
import { fetchJson } from "./server.js";

const FORMAT_MILLISECONDS = 250;
const COPIED_MILLISECONDS = 1500;
const AT_END_PIXELS = 60;

const ACTION_LABELS = {
  shorten: "Leave out the oldest messages",
  retry: "Retry",
  edit: "Edit",
  include: "Include them again",
  copy: "Copy reply",
};

const log = byId("log");

/** Changes the log, and scrolls with it unless the reader has scrolled up. */
function withAutoScroll(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < AT_END_PIXELS;
  change();
  if (atEnd) scrollToEnd();
}

export function scrollToEnd() {
  log.scrollTop = log.scrollHeight;
}

function statusNote({ reply, status, problem }) {
  if (status === "writing") return problem || (reply ? "" : "Waiting for the model…");
  if (status === "stopped") return reply ? "You stopped this reply." : "You stopped this before a reply came.";
  if (status === "length") return "This reply was cut off at the length limit.";
  if (status === "full") return "The chat no longer fits the model's context.";
  if (status === "failed") return `${reply ? "This reply was cut off." : "No reply came."} ${problem}`;
  return reply ? "" : "The model ended its turn without a word.";
}

function replyStatistics({ model, tokens, rate }) {
  const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  return [model, count, rate && `${rate.toFixed(1)} tokens/s`].filter(Boolean).join(" · ");
}

/** Shows one turn. `runAction` is called with the name of the button that was pressed, and the turn. */
export class TurnView {
  #turn;
  #thought = element("p", {});
  #thoughtDetails = element("details", { class: "thought" }, element("summary", {}, "Reasoning"), this.#thought);
  #answer = element("div", { class: "answer" });
  #note = element("p", {});
  #statistics = element("small", { class: "rate" });
  #actions = element("span", { class: "actions" });
  #boundary = element("p", { class: "boundary" });
  #animationFrame = 0;
  #latestText = "";
  #shownText = "";
  #isFormatting = false;
  #isUnformatted = false;

  constructor(turn, runAction) {
    this.#turn = turn;
    const question = element("article", { class: "user" }, ...(turn.pictures ?? []).map(picture), turn.question);
    const footer = element("footer", {}, this.#statistics, this.#actions);
    const reply = element("article", { class: "assistant" }, this.#thoughtDetails, this.#answer, this.#note, footer);
    this.element = element("div", { class: "turn" }, question, reply, this.#boundary);
    this.element.addEventListener("click", ({ target, detail }) => {
      // The first click of a double click may have put another button under the pointer.
      if (detail > 1) return;
      if (target.matches(".copy")) copy(target.closest("figure").querySelector("code").textContent, target);
      else if (target.dataset.key === "copy") copy(turn.reply.content, target);
      else if (target.dataset.key) runAction(target.dataset.key, turn);
    });
  }

  /** Updates once for each frame at most, since tokens may come faster than a long reply can be laid out. */
  updateSoon() {
    this.#animationFrame ||= requestAnimationFrame(() => {
      this.#animationFrame = 0;
      this.update();
    });
  }

  /** Shows the turn as far as it is written. */
  update() {
    const { reply, status, problem } = this.#turn;
    withAutoScroll(() => {
      show(this.#thought, reply?.reasoning);
      this.#thoughtDetails.hidden = !reply?.reasoning;
      show(this.#statistics, reply && replyStatistics(reply));
      show(this.#note, statusNote(this.#turn));
      this.#note.className = problem || status === "full" || status === "length" ? "note problem" : "note";
    });
    this.#latestText = reply?.content ?? "";
    this.#format();
  }

  /** Shows what depends on the other turns: its buttons, and whether it is the last one that the model does not read. */
  updateControls(actions, isBoundary) {
    const button = (name) => element("button", { type: "button", "data-key": name }, ACTION_LABELS[name]);
    const boundary = [new Text("The model no longer reads the messages above. "), button("include")];
    withAutoScroll(() => {
      this.element.classList.toggle("left-out", this.#turn.leftOut);
      patch(this.#actions, actions.map(button));
      patch(this.#boundary, isBoundary ? boundary : []);
      this.#boundary.hidden = !isBoundary;
    });
  }

  /** Tries again to format a reply that is shown plain because the server was away or wanted a key. */
  reformat() {
    if (!this.#isUnformatted) return;
    this.#shownText = "";
    this.#format();
  }

  /** Shows the latest text as the server formats its Markdown. The server escapes any HTML in it. */
  async #format() {
    if (this.#isFormatting) return;
    this.#isFormatting = true;
    while (this.#shownText !== this.#latestText) {
      const text = this.#latestText;
      const formatted = await fetchJson("page/markdown", { method: "POST", body: text }).catch(() => null);
      const parsed = element("template", {});
      if (formatted) parsed.innerHTML = formatted.html;
      else parsed.content.append(element("p", {}, text.trim()));
      withAutoScroll(() => patch(this.#answer, [...parsed.content.childNodes]));
      this.#shownText = text;
      this.#isUnformatted = !formatted;
      await new Promise((resolve) => setTimeout(resolve, FORMAT_MILLISECONDS));
    }
    this.#isFormatting = false;
  }
}

async function copy(text, button) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  button.dataset.outcome = copied || copyByCommand(text) ? "copied" : "failed";
  setTimeout(() => delete button.dataset.outcome, COPIED_MILLISECONDS);
}

/** Copies without `navigator.clipboard`, which a page lacks if it comes over plain HTTP from another machine. */
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
