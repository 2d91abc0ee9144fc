// Makes and updates elements.

export const byId = (id) => document.getElementById(id);

export const timeOfDay = (date) =>
  date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();

/** Makes an element. Strings among the children become text, never markup, and empty children are left out. */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

/** Shows a text in an element, or hides the element if the text is empty. */
export function show(target, text) {
  patch(target, text ? [new Text(text)] : []);
  target.hidden = !text;
}

/**
 * Makes an element's children look like the wanted nodes, and changes only what differs.
 * Replacing them would drop the reader's focus, selection and scroll positions.
 * A child that may come or go among its siblings needs a `data-key`.
 */
export function patch(parent, wanted) {
  const keyOf = (node) => node.dataset?.key;
  const wantedKeys = new Set(wanted.map(keyOf));
  for (const child of [...parent.children]) {
    if (keyOf(child) && !wantedKeys.has(keyOf(child))) child.remove();
  }
  let shown = parent.firstChild;
  for (const node of wanted) {
    if (shown?.nodeName === node.nodeName && keyOf(shown) === keyOf(node)) {
      if (node instanceof Text) patchText(shown, node.data);
      else patchElement(shown, node);
      shown = shown.nextSibling;
    } else {
      parent.insertBefore(node, shown);
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchText(shown, text) {
  if (shown.data === text) return;
  let alike = 0;
  while (alike < text.length && shown.data[alike] === text[alike]) alike += 1;
  shown.replaceData(alike, shown.length - alike, text.slice(alike));
}

function patchElement(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patch(shown, [...wanted.childNodes]);
}
