// Keeps the replies in step with the view. A question that the view no longer asks is cancelled, and its reply dropped.

import {
  addEffects,
  byAttribution,
  chooseTarget,
  dataOf,
  effectOf,
  isBusy,
  isForAnotherModel,
  listedNeurons,
  listing,
  mixtureLayer,
  openNeuron,
  setReply,
  state,
} from "./state.js";

const LOST = "The connection to ffnserve explore is lost. Check that it is still running, and try again.";
const NOT_YET = Symbol("the question waits for another's reply");

// Each gives its question as the state now puts it, or null if there is none.
// The server answers one at a time, so the slow ones wait for the quick.
const QUESTIONS = {
  model: () => ({}),
  word: ({ text }) => (state.word === null ? null : { text, word: state.word }),
  prediction: ({ text, target }) => ({ text, target }),
  pushes: ({ text, target }) => (byAttribution() ? null : after("prediction", { text, target })),
  "attribution-map": ({ text, target }) => (byAttribution() ? after("prediction", { text, target }) : null),
  attributions: ({ text, target, layer, position }) =>
    byAttribution() ? after("attribution-map", { text, target, layer, position }) : null,
  neuron: ({ text, neuron }) => {
    if (!neuron && isBusy(listing())) return NOT_YET;
    const open = openNeuron();
    return open ? { text, layer: open.layer, index: open.index } : null;
  },
  experts: ({ text }) => (mixtureLayer() ? { text, layer: mixtureLayer() } : null),
  outcome: ({ text, target, edits, by }) =>
    after(byAttribution() ? "attribution-map" : "pushes", { text, target, edits, by }),
  effects: ({ text, target }) => {
    if (!byAttribution()) return null;
    if (isBusy("attributions") || isBusy("outcome")) return NOT_YET;
    const missing = listedNeurons().filter((neuron) => effectOf(neuron) === undefined);
    const neurons = missing.map(({ layer, index, position }) => ({ layer, index, position }));
    return neurons.length ? { text, target, neurons } : null;
  },
};

const after = (name, question) => (isBusy(name) ? NOT_YET : question);

/** Nothing is asked of a model until it is known to be the view's. */
function questionNow(name) {
  if (name !== "model") {
    if (isBusy("model")) return NOT_YET;
    if (!dataOf("model") || !state.view.model || isForAnotherModel()) return null;
  }
  return QUESTIONS[name](state.view);
}

const latest = new Map(); // By name, this has the last question that was put, and the means to cancel it.

export function askWhatChanged() {
  for (const name of Object.keys(QUESTIONS)) {
    const question = questionNow(name);
    const key = question === NOT_YET ? NOT_YET : JSON.stringify(question);
    if (latest.get(name)?.key === key) continue;
    latest.get(name)?.controller.abort();
    const controller = new AbortController();
    latest.set(name, { key, controller });
    setReply(name, question === null ? {} : { busy: true, data: dataOf(name) });
    if (question !== null && question !== NOT_YET) ask(name, question, controller.signal);
  }
}

export function askAgainWhatFailed() {
  for (const [name, reply] of Object.entries(state.replies)) {
    if (reply.error) latest.delete(name);
  }
  askWhatChanged();
}

async function ask(name, question, signal) {
  const reply = await send(name, question, signal);
  if (signal.aborted) return;
  if (reply.isAnotherModel) {
    latest.delete("model");
    return askWhatChanged();
  }
  if (name === "effects" && reply.data) return addEffects(question.neurons, reply.data.effects);
  setReply(name, reply);
  if (name === "word" && reply.data) chooseTarget(reply.data.spellings[0].id, question.word);
}

async function send(name, question, signal) {
  const limit = dataOf("model")?.max_characters;
  const length = [...(question.text ?? "")].length;
  if (length > limit) return { error: `The text has ${length} characters, and this page takes ${limit}. Shorten it.` };
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(question) };
  try {
    const query = name === "model" ? "" : `?model=${dataOf("model").fingerprint}`;
    const response = await fetch(`api/${name}${query}`, { signal, ...(name === "model" ? {} : post) });
    if (response.status === 409) return { isAnotherModel: true };
    if (response.ok) return { data: await response.json() };
    const refusal = await response.json().catch(() => ({}));
    if (refusal.error) return { error: refusal.error };
    return { error: `The server failed with status ${response.status}. Its terminal may say why.`, mayPass: true };
  } catch {
    return { error: LOST, mayPass: true };
  }
}
