// The model picker, the system prompt and the API key.

import { byId, element, patch, show } from "./dom.js";
import { fetchJson, ServerError } from "./server.js";
import { browserStorage, remember, tabStorage } from "./storage.js";

// This is longer than a listing may take, so that each one ends before the next replaces it.
const RELIST_MILLISECONDS = 7000;

const picker = byId("model");
const system = byId("system");

let latestListing = 0;
let listingError = null;

export const systemPrompt = () => system.value.trim();

/** Opens the settings if the error is about the API key, whose field is there. */
export function revealKeyFor(error) {
  if (error?.status === 401) byId("settings").open = true;
}

/** Fills the picker with the models that can chat, and says so if there is none. */
export async function listModels() {
  latestListing += 1;
  const listing = latestListing;
  let error = null;
  try {
    const { data } = await fetchJson("v1/models");
    const names = data.filter(({ capabilities }) => capabilities.includes("chat")).map(({ id }) => id);
    const chosen = tabStorage.get("model") ?? picker.value;
    patch(picker, names.map((name) => element("option", { value: name, "data-key": name }, name)));
    picker.value = names.includes(chosen) ? chosen : names[0];
    if (!names.length) {
      const problem = data.length ? "None of this server's models can chat." : "No model is ready yet.";
      error = new ServerError(`${problem} The Mesh view shows what is deployed.`);
    }
  } catch (caught) {
    error = caught;
  }
  // Only the latest listing reports its error, since it may have used a new key.
  if (listing !== latestListing) return;
  listingError = error;
  picker.hidden = !picker.length;
  show(byId("problem"), error?.message);
  revealKeyFor(error);
}

/** Gives the name of the model to chat with, or throws the reason why there is none. */
export async function chosenModel() {
  if (!picker.value) await listModels();
  if (!picker.value) throw listingError ?? new ServerError("No model is ready yet.");
  if (listingError) listModels();
  tabStorage.set("model", picker.value);
  return picker.value;
}

function showSystemPrompt() {
  show(byId("system-in-force"), systemPrompt() && ` · System prompt: ${systemPrompt()}`);
}

remember(byId("key"));
byId("key").addEventListener("change", listModels);

// A new tab starts with the system prompt that was typed last, in plain view.
remember(system, browserStorage.get("system") ?? "");
byId("settings").open = Boolean(systemPrompt());
showSystemPrompt();
system.addEventListener("input", () => {
  browserStorage.set("system", system.value);
  showSystemPrompt();
});

picker.addEventListener("change", () => tabStorage.set("model", picker.value));
addEventListener("focus", listModels);
setInterval(() => {
  const mayHaveChanged = listingError && listingError.status !== 401;
  if (mayHaveChanged && !document.hidden) listModels();
}, RELIST_MILLISECONDS);
