// The choices and the vectors outlive a reload, in this tab's own storage. The API key is never stored.
import { state } from "./state.js";

const STORAGE_NAME = `ffnserve explorer ${location.pathname}`;

function tryToStore(input) {
  const { modelName, layerName, part, language } = state;
  try {
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify({ modelName, layerName, part, language, input }));
    return true;
  } catch {
    return false; // The storage is full, or the browser forbids it.
  }
}

// If the vectors do not fit, that fact is stored, so that the page asks for them again and takes no sample.
export function save() {
  if (!tryToStore(state.input)) tryToStore({ origin: "lost", label: "", text: "", sequences: null });
}

export function restore() {
  try {
    Object.assign(state, JSON.parse(sessionStorage.getItem(STORAGE_NAME)));
  } catch {
    // Without storage, the page starts afresh.
  }
}
