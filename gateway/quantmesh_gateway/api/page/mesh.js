// The view of the mesh, which asks the gateway for its figures while it shows.

import { byId, element, patch, show, timeOfDay } from "./dom.js";
import { fetchJson, sentence } from "./server.js";
import { revealKeyFor } from "./settings.js";

const POLL_MILLISECONDS = 2000;
const UNKNOWN = "unknown";

/** This has the gateway's last answer and the controller's, each as { at, data }, or null before the first. */
const lastAnswers = { gateway: null, controller: null };
let firstAskedAt = null;
let isAsking = false;

const formatBytes = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(2)} GB` : `${(bytes / 1e6).toFixed(1)} MB`);
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const findModel = (description, name) => description?.models.find((model) => model.name === name);

function table(key, titles, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, String(cell))));
  const created = element("table", {}, row("th", titles), ...rows.map((cells) => row("td", cells)));
  return element("div", { class: "wide", tabindex: 0, "data-key": key }, created);
}

/** Makes a table with a row for each run of layers that are alike, and a column for each role. */
function layerTable(layers) {
  const roles = [...new Set(layers.flatMap(({ formats }) => Object.keys(formats)))].sort();
  const runs = [];
  for (const { name, formats } of layers) {
    const cells = roles.map((role) => formats[role] ?? "");
    if (String(runs.at(-1)?.cells) === String(cells)) runs.at(-1).last = name;
    else runs.push({ first: name, last: name, cells });
  }
  const rows = runs.map(({ first, last, cells }) => [first === last ? first : `${first}–${last}`, ...cells]);
  return table("layers", ["Layers", ...roles], rows);
}

function quantizationParts({ layers }) {
  const numbered = layers.filter(({ name }) => name);
  const others = layers.filter(({ name }) => !name).flatMap(({ formats }) => Object.entries(formats));
  return [
    element("h3", {}, "Quantization"),
    numbered.length ? layerTable(numbered) : element("p", {}, "This model's engine reads the checkpoint itself."),
    element("p", {}, others.map(([role, format]) => `${role}: ${format}`).sort().join(" · ")),
  ];
}

/** Lists a model's figures. `served` is the gateway's description, and `deployed` is the controller's, if any. */
function figureList(served, deployed, rateOf, controllerClass) {
  const figure = (name, value, className = "") =>
    element("div", { class: className }, element("dt", {}, name), element("dd", {}, String(value)));
  return element(
    "dl",
    { "data-key": "figures" },
    figure("Replicas ready", served.asleep ? "asleep" : `${served.replicas.length} of ${served.wanted}`),
    figure("Weights", deployed?.weights ? formatBytes(deployed.weights.bytes) : UNKNOWN, controllerClass),
    figure("Context", served.context.toLocaleString()),
    figure("Output tokens/s", rateOf(served, "generation_tokens")),
    figure("Prompt tokens/s", rateOf(served, "prompt_tokens")),
    figure("Prefix cache hits", percent(served.prefix_cache_hits, served.prompt_tokens)),
    figure("Restarts", deployed?.restarts ?? UNKNOWN, controllerClass),
    figure("Wakes", deployed?.wakes ?? UNKNOWN, controllerClass),
  );
}

function loadTable(loads) {
  const rows = loads.map((load, index) => [
    index + 1,
    load.running,
    load.waiting,
    percent(load.used_pages, load.total_pages),
    load.preemptions,
  ]);
  return table("loads", ["Replica", "Running", "Waiting", "KV cache", "Preemptions"], rows);
}

const remark = (text) => element("p", {}, text);
const warning = (text) => element("p", { class: "problem" }, text);

function replicaState({ state, progress, problem, last_restart_cause: cause }) {
  if (state === "ready") return cause && remark(`A replica is ready again after a restart. ${sentence(cause)}`);
  const text = `A replica is ${state}${progress && ` (${progress})`}.`;
  const reasons = [...new Set([cause, problem])].filter(Boolean).map(sentence);
  return reasons.length ? warning([text, ...reasons].join(" ")) : remark(text);
}

function failureWarning({ name, base, cause }) {
  return warning(`${base ? `Its adapter ${name}` : "It"} failed to load. ${sentence(cause)}`);
}

/** Says what keeps a model, its replicas or its adapters from answering. */
function modelStates(name, served, deployed) {
  const replicas = deployed?.replicas ?? [];
  const failures = lastAnswers.controller?.data.failures.filter((failure) => (failure.base || failure.name) === name) ?? [];
  const problem = deployed?.problem || served?.problem;
  const isToldByReplica = replicas.some((replica) => replica.problem === problem);
  return [
    deployed && !served && !problem && remark("It is loading, and does not answer yet."),
    problem && !isToldByReplica && warning(sentence(problem)),
    ...replicas.map(replicaState),
    ...failures.map(failureWarning),
  ];
}

function modelSection(name, mesh, rateOf) {
  const served = findModel(mesh, name);
  const deployed = findModel(lastAnswers.controller?.data, name);
  const controllerClass = mesh.controller ? "" : "stale";
  return element(
    "section",
    { "data-key": `model ${name}` },
    element("h2", {}, name),
    element("div", { class: controllerClass }, ...modelStates(name, served, deployed)),
    served && figureList(served, deployed, rateOf, controllerClass),
    served?.adapters.length && element("p", { "data-key": "adapters" }, `Adapters: ${served.adapters.join(", ")}`),
    served?.replicas.length && loadTable(served.replicas),
    deployed?.weights && element("div", { "data-key": "quantization" }, ...quantizationParts(deployed.weights)),
  );
}

function storeSection(mesh) {
  const nodes = Object.entries(lastAnswers.controller.data.store_bytes).map(([node, bytes]) => [node, formatBytes(bytes)]);
  const attributes = { class: mesh.controller ? "" : "stale", "data-key": "store" };
  return element("section", attributes, element("h2", {}, "Shared memory"), table("nodes", ["Node", "Shard store"], nodes));
}

function showFigures(mesh, previousMesh) {
  function rateOf(model, counter) {
    const earlier = findModel(previousMesh, model.name);
    if (!earlier || model[counter] < earlier[counter]) return "…";
    return ((model[counter] - earlier[counter]) / (mesh.time - previousMesh.time)).toFixed(1);
  }
  const { models = [], failures = [] } = lastAnswers.controller?.data ?? {};
  const names = [...new Set([...mesh.models, ...models, ...failures].map(({ name, base }) => base || name))].sort();
  const sections = names.map((name) => modelSection(name, mesh, rateOf));
  if (!names.length && mesh.controller) sections.push(element("p", { "data-key": "none" }, "No model is deployed."));
  if (lastAnswers.controller) sections.push(storeSection(mesh));
  patch(byId("figures"), sections);
}

function silenceMessage(who, last) {
  const since = `Nothing has been heard from ${who} since ${timeOfDay(last?.at ?? firstAskedAt)}`;
  return last ? `${since}. The faded figures are from then.` : `${since}, when this page first asked.`;
}

export async function refreshMesh() {
  if (isAsking || byId("mesh-view").hidden || document.hidden) return;
  isAsking = true;
  firstAskedAt ??= new Date();
  let mesh = null;
  let error = null;
  try {
    mesh = await fetchJson("page/mesh");
  } catch (caught) {
    error = caught;
  }
  isAsking = false;
  byId("figures").classList.toggle("stale", !mesh);
  if (mesh) {
    const previousMesh = lastAnswers.gateway?.data;
    lastAnswers.gateway = { at: new Date(), data: mesh };
    if (mesh.controller) lastAnswers.controller = { at: new Date(), data: mesh.controller };
    showFigures(mesh, previousMesh);
    show(byId("updated"), `Updated at ${timeOfDay(lastAnswers.gateway.at)}`);
    show(byId("mesh-problem"), mesh.controller ? "" : silenceMessage("the controller", lastAnswers.controller));
  } else if (error.status) {
    const age = lastAnswers.gateway ? ` The faded figures are from ${timeOfDay(lastAnswers.gateway.at)}.` : "";
    show(byId("mesh-problem"), error.message + age);
    revealKeyFor(error);
  } else {
    show(byId("mesh-problem"), `${error.message} ${silenceMessage("it", lastAnswers.gateway)}`);
  }
}

setInterval(refreshMesh, POLL_MILLISECONDS);
document.addEventListener("visibilitychange", refreshMesh);
