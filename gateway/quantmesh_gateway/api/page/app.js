// Starts the page, and shows the view that the address names.

import { showChat } from "./chat.js";
import { refreshMesh } from "./mesh.js";
import { listModels } from "./settings.js";

function showView() {
  const view = location.hash === "#mesh" ? "mesh" : "chat";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  for (const part of document.querySelectorAll("[data-view]")) part.hidden = part.dataset.view !== view;
  if (view === "mesh") {
    refreshMesh();
  } else {
    listModels();
    showChat();
  }
}

addEventListener("hashchange", showView);
showView();
