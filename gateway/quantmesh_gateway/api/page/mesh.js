// The view of the mesh, which asks the gateway for its figures while it shows.

import { byId, call, element, report } from "./app.js";

const POLL_MILLISECONDS = 2000;

let before = null;

const size = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(2)} GB` : `${(bytes / 1e6).toFixed(1)} MB`);
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;

function table(titles, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, String(cell))));
  const made = element("table", {}, row("th", titles), ...rows.map((cells) => row("td", cells)));
  return element("div", { className: "wide" }, made);
}

/** A row for each run of layers that are alike, and a column for each role. */
function layerTable(layers) {
  const roles = [...new Set(layers.flatMap(({ formats }) => Object.keys(formats)))].sort();
  const runs = [];
  for (const { name, formats } of layers) {
    const cells = roles.map((role) => formats[role] ?? "");
    if (String(runs.at(-1)?.cells) === String(cells)) runs.at(-1).last = name;
    else runs.push({ first: name, last: name, cells });
  }
  const rows = runs.map(({ first, last, cells }) => [first === last ? first : `${first}–${last}`, ...cells]);
  return table(["Layers", ...roles], rows);
}

function describe(model, now) {
  const earlier = before?.models.find(({ name }) => name === model.name);
  const rate = (key) => (earlier ? (Math.max(0, model[key] - earlier[key]) / (now - before.time)).toFixed(1) : "…");
  const figures = {
    "Replicas ready": model.asleep ? "asleep" : `${model.replicas.length} of ${model.wanted}`,
    Weights: size(model.weights.bytes),
    Context: model.context.toLocaleString(),
    "Output tokens/s": rate("generation_tokens"),
    "Prompt tokens/s": rate("prompt_tokens"),
    "From the prefix cache": percent(model.prefix_cache_hits, model.prompt_tokens),
    Restarts: model.restarts,
    Wakes: model.wakes,
  };
  const listed = Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, String(value))),
  );
  const replicas = model.replicas.map((load, at) => [
    at + 1,
    load.running,
    load.waiting,
    percent(load.used_pages, load.total_pages),
    load.preemptions,
  ]);
  const outside = model.weights.layers.filter(({ name }) => !name).flatMap(({ formats }) => Object.entries(formats));
  const layers = model.weights.layers.filter(({ name }) => name);
  return element(
    "section",
    {},
    element("h2", {}, model.name),
    model.problem && element("p", { className: "problem" }, model.problem),
    element("dl", {}, ...listed),
    element("p", {}, model.adapters.length ? `Adapters: ${model.adapters.join(", ")}` : ""),
    table(["Replica", "Running", "Waiting", "KV cache", "Preemptions"], replicas),
    element("h3", {}, "Quantization"),
    layers.length ? layerTable(layers) : element("p", {}, "This model's engine reads the checkpoint itself."),
    element("p", {}, outside.map(([role, format]) => `${role}: ${format}`).sort().join(" · ")),
  );
}

async function refresh() {
  const view = byId("mesh-view");
  if (view.hidden || document.hidden) return;
  try {
    const mesh = await (await call("page/mesh")).json();
    const nodes = Object.entries(mesh.store_bytes).map(([node, bytes]) => [node, size(bytes)]);
    const scrolled = [...view.querySelectorAll(".wide")].map((each) => each.scrollLeft);
    view.replaceChildren(
      ...mesh.models.map((model) => describe(model, mesh.time)),
      element("section", {}, element("h2", {}, "Shared memory"), table(["Node", "Shard store"], nodes)),
    );
    view.querySelectorAll(".wide").forEach((each, at) => (each.scrollLeft = scrolled[at] ?? 0));
    before = mesh;
    report(null);
  } catch (error) {
    report(error);
  }
}

addEventListener("hashchange", refresh);
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
