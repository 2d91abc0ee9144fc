// Keeps texts in the browser, which may be full or may forbid it.

function area(name) {
  return {
    get(key) {
      try {
        return window[name].getItem(key);
      } catch {
        return null;
      }
    },
    /** Tells whether the text was kept. */
    set(key, text) {
      try {
        window[name].setItem(key, text);
        return true;
      } catch {
        return false;
      }
    },
  };
}

/** This storage outlasts a reload, and each tab has its own, so that two chats cannot overwrite each other. */
export const tabStorage = area("sessionStorage");
export const browserStorage = area("localStorage");

/** Fills a field with what it held before a reload, and keeps what is typed into it. */
export function remember(field, initial = "") {
  const keep = () => tabStorage.set(field.id, field.value);
  field.value = tabStorage.get(field.id) ?? initial;
  field.addEventListener("input", keep);
  keep();
}
