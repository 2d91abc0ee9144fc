// Makes and updates elements.

export const byId = (id) => document.getElementById(id);

export const timeOfDay = (date) =>
  date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();

/** Makes an element. Strings among the children become text, never markup, and empty children are left out. */
export function element(tag, attributes, ...children) {
  const created = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) created.setAttribute(name, value);
  created.append(...children.filter(Boolean));
  return created;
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
  let current = parent.firstChild;
  for (const node of wanted) {
    if (current?.nodeName === node.nodeName && keyOf(current) === keyOf(node)) {
      if (node instanceof Text) patchText(current, node.data);
      else patchElement(current, node);
      current = current.nextSibling;
    } else {
      parent.insertBefore(node, current);
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchText(current, text) {
  if (current.data === text) return;
  let commonLength = 0;
  while (commonLength < text.length && current.data[commonLength] === text[commonLength]) commonLength += 1;
  current.replaceData(commonLength, current.length - commonLength, text.slice(commonLength));
}

function patchElement(current, wanted) {
  for (const name of current.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
  patch(current, [...wanted.childNodes]);
}
