// The chat's turns: what is sent to the model, and what comes back after a reload. Nothing here touches the page.
//
// A turn has these fields:
//   question   What the user wrote.
//   pictures   The data: URLs of the pictures that go with it.
//   reply      Null until the first token, and then { model, content, reasoning, tokens, rate }.
//   status     "writing", "done", "stopped", "length" (the reply met the limit), "full" (the chat does not fit
//              the context), or "failed".
//   problem    A sentence on what went wrong, or "".
//   leftOut    True if the turn is no longer sent, to make room in the context.

import { tabStorage } from "./storage.js";

function userMessage({ question, pictures }) {
  if (!pictures?.length) return { role: "user", content: question };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...parts, { type: "text", text: question }] };
}

export class Conversation {
  turns = [];
  /** These are the turns that "New chat" put away. */
  cleared = [];

  constructor() {
    Object.assign(this, JSON.parse(tabStorage.get("chat")));
    for (const turn of [...this.turns, ...this.cleared].filter(({ status }) => status === "writing")) {
      turn.status = "failed";
      turn.problem = "The page was left or reloaded.";
    }
  }

  /** Saves the chat in the browser, and tells whether it would outlast a reload. */
  save() {
    return tabStorage.set("chat", JSON.stringify(this)) || !this.turns.length;
  }

  add(question, pictures) {
    const turn = { question, pictures, reply: null, status: "writing", problem: "", leftOut: false };
    this.turns.push(turn);
    return turn;
  }

  remove(turn) {
    this.turns = this.turns.filter((other) => other !== turn);
  }

  moveToEnd(turn) {
    this.remove(turn);
    this.turns.push(turn);
  }

  clear() {
    if (!this.turns.length) return;
    this.cleared = this.turns;
    this.turns = [];
  }

  undoClear() {
    this.turns = this.cleared;
    this.cleared = [];
  }

  /** Lists the other turns that the model reads with this one. A question that got no reply is not among them. */
  contextOf(turn) {
    return this.turns.filter((other) => other !== turn && other.reply && !other.leftOut);
  }

  messagesFor(turn, systemPrompt) {
    const earlier = this.contextOf(turn).flatMap((other) => [
      userMessage(other),
      { role: "assistant", content: other.reply.content, reasoning_content: other.reply.reasoning },
    ]);
    const system = systemPrompt ? [{ role: "system", content: systemPrompt }] : [];
    return [...system, ...earlier, userMessage(turn)];
  }

  /** Leaves out the older half of a turn's context, so that there is room for several more. Returns those turns. */
  leaveOutOldest(turn) {
    const context = this.contextOf(turn);
    const oldest = context.slice(0, Math.ceil(context.length / 2));
    for (const other of oldest) other.leftOut = true;
    return oldest;
  }

  includeAgain(turns = this.turns) {
    for (const turn of turns) turn.leftOut = false;
  }
}
