// Keeps texts in the browser, which may be full or may forbid it.

/** Wraps one of the browser's storages so that it never throws. */
function safeStorage(name) {
  return {
    get(key) {
      try {
        return window[name].getItem(key);
      } catch {
        return null;
      }
    },
    /** Stores a text, and tells whether that worked. */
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
export const tabStorage = safeStorage("sessionStorage");
export const browserStorage = safeStorage("localStorage");

/** Fills a field with what it held before a reload, and keeps what is typed into it. */
export function remember(field, initial = "") {
  const keep = () => tabStorage.set(field.id, field.value);
  field.value = tabStorage.get(field.id) ?? initial;
  field.addEventListener("input", keep);
  keep();
}
