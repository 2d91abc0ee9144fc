// Calls the server. Every failure becomes an error whose message is a plain sentence, never the browser's own.

import { byId } from "./dom.js";

const TIMEOUT_MILLISECONDS = 6000;

export class ServerError extends Error {
  /** `status` is 0 if the server sent none, and `code` is OpenAI's name for the error. */
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** Makes a sentence of one of the server's messages, which begin in lower case and have no full stop. */
export function sentence(text) {
  const capitalized = text.replace(/^\p{Ll}(?=\p{Ll}* )/u, (first) => first.toUpperCase());
  return capitalized.replace(/[^.]$/, "$&.");
}

function keyError(message) {
  return new ServerError(message, 401);
}

function authorization() {
  const key = byId("key").value.trim();
  const [badCharacter] = key.match(/[^!-~]/u) ?? [];
  if (badCharacter) {
    throw keyError(`This API key has the character “${badCharacter}”. A key has only ASCII letters, digits and punctuation.`);
  }
  return key ? { authorization: `Bearer ${key}` } : {};
}

async function fetchOrThrow(path, options) {
  const bearer = authorization();
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...bearer } });
  if (response.ok) return response;
  if (response.status === 401) {
    throw keyError(bearer.authorization ? "This API key is wrong." : "This server needs an API key.");
  }
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `the server, or a proxy before it, answered with status ${response.status}`;
  throw new ServerError(sentence(message), response.status, error?.code);
}

function asServerError(error, connectionMessage) {
  if (error instanceof ServerError) return error;
  if (error.name === "TimeoutError") return new ServerError("The server does not answer.");
  if (error instanceof SyntaxError) return new ServerError("The server's answer cannot be read.");
  return new ServerError(connectionMessage);
}

/** Asks for JSON that a healthy server has at hand, and so gives up on one that hangs. */
export async function fetchJson(path, options = {}) {
  try {
    const response = await fetchOrThrow(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
    return await response.json();
  } catch (error) {
    throw asServerError(error, "The server cannot be reached.");
  }
}

/** Yields the chunks of a chat completion. It ends without an error only if the server finished the reply. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const options = { method: "POST", headers: { "content-type": "application/json" }, body, signal };
  const lostMessage = "The connection to the server was lost.";
  let response = null;
  try {
    response = await fetchOrThrow("v1/chat/completions", options);
    for await (const data of eventData(response)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(sentence(chunk.error.message), 0, chunk.error.code);
      yield chunk;
    }
  } catch (error) {
    throw asServerError(error, response ? lostMessage : "The server cannot be reached.");
  }
  throw new ServerError(lostMessage);
}

async function* eventData(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (partialLine + read.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}
