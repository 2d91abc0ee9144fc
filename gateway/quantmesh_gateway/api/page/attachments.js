// Holds the pictures that go with the next message. They are pasted, dropped or chosen.

import { byId, element, show } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// In base64, a larger file would exceed what a request may have.
const MAX_BYTES = 11 << 20;

/** These are data: URLs. */
let attached = [];

function update(problem = "") {
  const buttons = attached.map((url, index) => {
    const label = `Remove picture ${index + 1}`;
    const button = element("button", { type: "button", class: "quiet", title: label, "aria-label": label });
    button.append(picture(url));
    button.addEventListener("click", () => {
      attached.splice(index, 1);
      update();
      byId("message").focus();
    });
    return button;
  });
  byId("attached").replaceChildren(...buttons);
  byId("attached").hidden = !attached.length;
  show(byId("attach-problem"), problem);
}

function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(reader.error));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  const problems = [];
  for (const file of files) {
    if (!TYPES.includes(file.type)) problems.push(`${file.name} is no PNG, JPEG, WebP or GIF picture.`);
    else if (file.size > MAX_BYTES) problems.push(`${file.name} has more than ${MAX_BYTES >> 20} MB.`);
    else await readAsUrl(file).then((url) => attached.push(url), () => problems.push(`${file.name} cannot be read.`));
  }
  update(problems.join(" "));
}

export const picture = (url) => element("img", { class: "picture", src: url, alt: "A picture that you added" });

export const hasAttachments = () => attached.length > 0;

/** Gives the pictures, and empties the list. */
export function takeAttachments() {
  const taken = attached;
  attached = [];
  update();
  return taken;
}

export function attachAgain(urls = []) {
  attached.unshift(...urls);
  update();
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  // Otherwise the same file could not be chosen twice in a row.
  target.value = "";
});
byId("message").addEventListener("paste", (event) => {
  // A spreadsheet copies its cells both as text and as a picture, and the text is what is meant.
  const { files, types } = event.clipboardData;
  if (!files.length || types.includes("text/plain")) return;
  event.preventDefault();
  attach([...files]);
});
byId("chat-view").addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
byId("chat-view").addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
