// What both views share: calls to the server, the settings, and which view shows.

export const byId = (id) => document.getElementById(id);

/** Makes an element. Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Fetches with the API key, and throws the server's own message on an error. */
export async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("settings").open = true;
    throw new Error(key ? "This API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export function report(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

export async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const chosen = byId("model").value;
    byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    report(data.length ? null : new Error("No model is served yet."));
  } catch (error) {
    report(error);
  }
}

function showView() {
  const view = location.hash === "#mesh" ? "mesh" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    byId(`${name}-view`).hidden = name !== view;
  }
  listModels();
}

// The key lasts as long as the tab.
for (const [id, storage] of [["key", sessionStorage], ["system", localStorage]]) {
  byId(id).value = storage.getItem(id) ?? "";
  byId(id).addEventListener("input", () => storage.setItem(id, byId(id).value));
}
byId("key").addEventListener("change", listModels);
addEventListener("focus", listModels);
addEventListener("hashchange", showView);
showView();
