// The chat view: it sends messages, and follows the replies.

import { attachAgain, hasAttachments, takeAttachments } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { byId, timeOfDay } from "./dom.js";
import { scrollToEnd, TurnView } from "./log.js";
import { streamChat } from "./server.js";
import { chosenModel, listModels, revealKeyFor, systemPrompt } from "./settings.js";
import { remember } from "./storage.js";

// A live server sends a chunk at least every 10 s, even while the request waits in its queue.
const SILENCE_MILLISECONDS = 30_000;

const messageBox = byId("message");
const touchScreen = matchMedia("(pointer: coarse)");
const chat = new Conversation();
const views = new Map();

/** This is the AbortController of the reply that is being written, or null. */
let activeRequest = null;

/** Names the buttons that a turn shows. */
function actionsFor(turn) {
  if (turn.status === "writing") return [];
  const actions = turn.reply?.content ? ["copy"] : [];
  // A reply can be written again only if no later one rests on it.
  const mayRetry = !turn.reply || (turn.status !== "done" && turn === chat.turns.at(-1));
  if (activeRequest || !mayRetry) return actions;
  const needsRoom = ["full", "length"].includes(turn.status) && chat.contextOf(turn).length > 0;
  const beforeRetry = needsRoom ? ["shorten"] : [];
  const afterRetry = turn.reply ? actions : ["edit"];
  return [...beforeRetry, "retry", ...afterRetry];
}

/** Brings the page and the browser's copy of the chat up to date. */
function update() {
  const focused = document.activeElement;
  for (const [turn, view] of views) {
    if (chat.turns.includes(turn)) continue;
    view.element.remove();
    views.delete(turn);
  }
  const lastLeftOut = chat.turns.findLast(({ leftOut }) => leftOut);
  chat.turns.forEach((turn, index) => {
    if (!views.has(turn)) views.set(turn, new TurnView(turn, runAction));
    const view = views.get(turn);
    const elementAtIndex = byId("log").children[index] ?? null;
    if (elementAtIndex !== view.element) byId("log").insertBefore(view.element, elementAtIndex);
    view.update();
    view.updateControls(actionsFor(turn), turn === lastLeftOut);
  });
  byId("send").ariaDisabled = String(Boolean(activeRequest));
  byId("stop").hidden = !activeRequest;
  byId("undo-clear").hidden = chat.turns.length > 0 || !chat.cleared.length;
  if (!focused.isConnected || focused.hidden) focusComposer();
  chat.save();
}

/** Focuses the message box. On a touch screen it takes the button, since the keyboard would cover the reply. */
function focusComposer() {
  if (!touchScreen.matches) messageBox.focus();
  else if (document.activeElement !== messageBox) byId("send").focus();
}

/** Streams the model's reply into a turn. An earlier, cut reply stays until the new one has begun. */
async function streamReply(turn, signal) {
  const model = await chosenModel();
  const request = { model, messages: chat.messagesFor(turn, systemPrompt()) };
  const reply = { model, content: "", reasoning: "", tokens: 0, rate: 0 };
  let firstTokenAt = 0;
  let elapsedSeconds = 0;
  let finishReason = null;
  let silenceTimer = watchSilence(turn);
  try {
    for await (const { choices, usage } of streamChat(request, signal)) {
      clearTimeout(silenceTimer);
      silenceTimer = watchSilence(turn);
      const { delta, finish_reason } = choices[0] ?? {};
      finishReason ??= finish_reason;
      // An empty chunk only keeps the connection alive.
      if (delta?.content || delta?.reasoning_content) {
        firstTokenAt ||= performance.now();
        elapsedSeconds = (performance.now() - firstTokenAt) / 1000;
        reply.content += delta.content ?? "";
        reply.reasoning += delta.reasoning_content ?? "";
        reply.tokens += 1;
        turn.reply = reply;
      }
      if (usage) reply.tokens = usage.completion_tokens;
      reply.rate = elapsedSeconds && (reply.tokens - 1) / elapsedSeconds;
      turn.problem = "";
      views.get(turn)?.updateSoon();
    }
  } finally {
    clearTimeout(silenceTimer);
  }
  return finishReason === "length" ? "length" : "done";
}

/** Starts a timer that marks a silent reply. A server that hangs may yet go on, so giving up is left to the user. */
function watchSilence(turn) {
  const since = new Date();
  return setTimeout(() => {
    turn.problem = `Nothing has come from the server since ${timeOfDay(since)}.`;
    views.get(turn)?.updateSoon();
  }, SILENCE_MILLISECONDS);
}

function recordFailure(turn, error) {
  const isTooLong = error.code === "context_length_exceeded" || error.status === 413;
  turn.status = isTooLong && chat.contextOf(turn).length ? "full" : "failed";
  turn.problem = error.message;
  if (isTooLong) {
    const subject = systemPrompt() ? "This message and the system prompt are" : "This message is";
    turn.problem = `${subject} too long for the model, even without the rest of the chat.`;
  }
  revealKeyFor(error);
  if (error.status === 404) listModels();
}

async function generateReply(turn) {
  activeRequest = new AbortController();
  const { signal } = activeRequest;
  turn.status = "writing";
  turn.problem = "";
  chat.moveToEnd(turn);
  update();
  scrollToEnd();
  try {
    turn.status = await streamReply(turn, signal);
  } catch (error) {
    turn.status = "stopped";
    turn.problem = "";
    if (!signal.aborted) recordFailure(turn, error);
  }
  activeRequest = null;
  update();
}

/** Leaves out old turns until the chat fits. If that brings no reply, they are all included again. */
async function generateWithShorterChat(turn) {
  const previousReply = turn.reply;
  const leftOut = [];
  do {
    leftOut.push(...chat.leaveOutOldest(turn));
    await generateReply(turn);
  } while (turn.status === "full");
  if (turn.reply === previousReply) chat.includeAgain(leftOut);
  update();
}

function setDraft(text) {
  messageBox.value = text;
  messageBox.dispatchEvent(new Event("input"));
}

function runAction(action, turn) {
  if (action === "retry") generateReply(turn);
  if (action === "shorten") generateWithShorterChat(turn);
  if (action === "include") chat.includeAgain();
  if (action === "edit") {
    chat.remove(turn);
    attachAgain(turn.pictures);
    setDraft([turn.question, messageBox.value].filter(Boolean).join("\n\n"));
    messageBox.focus();
  }
  update();
}

function reformat() {
  for (const view of views.values()) view.reformat();
}

export function showChat() {
  update();
  reformat();
  scrollToEnd();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  focusComposer();
  if (activeRequest || !(messageBox.value.trim() || hasAttachments())) return;
  const turn = chat.add(messageBox.value, takeAttachments());
  setDraft("");
  generateReply(turn);
});

messageBox.addEventListener("keydown", (event) => {
  // Safari ends a composition before it reports the Enter that ended it, and gives that key the code 229.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  const makesNewLine = event.shiftKey || touchScreen.matches;
  if (makesNewLine && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

byId("stop").addEventListener("click", () => activeRequest?.abort());
byId("clear").addEventListener("click", () => {
  activeRequest?.abort();
  chat.clear();
  update();
  focusComposer();
});
byId("undo-clear").addEventListener("click", () => {
  chat.undoClear();
  showChat();
});
byId("key").addEventListener("change", reformat);

// A phone may discard a hidden tab without unloading it.
document.addEventListener("visibilitychange", () => chat.save());
addEventListener("beforeunload", (event) => {
  // If the chat cannot be saved, the browser asks before it leaves the page.
  if (!chat.save()) event.preventDefault();
});

remember(messageBox);
