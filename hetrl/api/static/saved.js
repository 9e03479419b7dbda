// What outlives a reload. A browser may refuse its storage, or fill it, and the page then forgets sooner.

const held = new Map();

/** A tab's own copy comes first, so that two tabs keep a text each. */
export function recall(key) {
  try {
    return held.get(key) ?? JSON.parse(sessionStorage[`hetrl.${key}`] ?? localStorage[`hetrl.${key}`] ?? null);
  } catch {
    return null;
  }
}

export function keepInTab(key, value) {
  held.set(key, value);
  write("sessionStorage", key, value);
}

export function keep(key, value) {
  keepInTab(key, value);
  write("localStorage", key, value);
}

function write(storage, key, value) {
  try {
    window[storage].setItem(`hetrl.${key}`, JSON.stringify(value));
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
  }
}
