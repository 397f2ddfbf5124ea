// Keeps the replies in step with the view. A question that the view no longer asks is cancelled, and its reply dropped.

import { chooseTarget, dataOf, isBusy, mixtureLayer, openNeuron, setReply, state } from "./state.js";

const LOST = "The connection to ffnserve explore is lost. Check that it is still running, and try again.";
const NOT_YET = Symbol("the question waits for another's reply");

// Each gives its question as the state now puts it, or null if there is none.
// The server answers one at a time, so the slow ones wait for the quick.
const QUESTIONS = {
  model: () => ({}),
  word: () => (state.word === null ? null : { word: state.word }),
  prediction: ({ text, target }) => ({ text, target }),
  pushes: ({ text, target }) => (isBusy("prediction") ? NOT_YET : { text, target }),
  neuron: ({ text, neuron }) => {
    if (!neuron && isBusy("pushes")) return NOT_YET;
    const open = openNeuron();
    return open ? { text, layer: open.layer, index: open.index } : null;
  },
  experts: ({ text }) => (mixtureLayer() ? { text, layer: mixtureLayer() } : null),
  outcome: ({ text, target, edits }) => (isBusy("pushes") ? NOT_YET : { text, target, edits }),
};

const latest = new Map(); // By name, this has the last question that was put, and the means to cancel it.

export function askWhatChanged() {
  for (const [name, put] of Object.entries(QUESTIONS)) {
    const question = put(state.view);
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
  setReply(name, reply);
  if (name === "word" && reply.data) chooseTarget(reply.data.id, question.word);
}

async function send(name, question, signal) {
  const limit = dataOf("model")?.max_characters;
  const length = [...(question.text ?? "")].length;
  if (length > limit) return { error: `The text has ${length} characters, and this page takes ${limit}. Shorten it.` };
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(question) };
  try {
    const response = await fetch(`api/${name}`, { signal, ...(name === "model" ? {} : post) });
    if (response.ok) return { data: await response.json() };
    const refusal = await response.json().catch(() => ({}));
    if (refusal.error) return { error: refusal.error };
    return { error: `The server failed with status ${response.status}. Its terminal may say why.`, mayPass: true };
  } catch {
    return { error: LOST, mayPass: true };
  }
}
