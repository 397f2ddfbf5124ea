// The choices, edits and vectors outlive a reload, in this tab's own storage. The API key is never stored.
import { missingInput, state } from "./state.js";

const STORAGE_NAME = `ffnserve explorer ${location.pathname}`;

function tryToStore(vectors) {
  const { modelName, fingerprint, layerName, part, neuron, silenced, language } = state;
  const choices = { modelName, fingerprint, layerName, part, neuron, silenced, language };
  try {
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify({ ...choices, ...vectors }));
    return true;
  } catch {
    return false; // The storage is full, or the browser forbids it.
  }
}

// If the vectors do not fit, that fact is stored, so that the page asks for them again and takes no sample.
export function save() {
  const { input, sequence, firstToken } = state;
  if (tryToStore({ input, sequence, firstToken })) return;
  tryToStore({ input: missingInput("Your vectors were too many to keep over a reload. Give them again.") });
}

export function restore() {
  try {
    Object.assign(state, JSON.parse(sessionStorage.getItem(STORAGE_NAME)));
  } catch {
    // Without storage, the page starts afresh.
  }
}
