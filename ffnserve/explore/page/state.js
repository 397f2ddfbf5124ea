// All that the page knows. Only the functions here change it, and each change is announced to the listeners.

export const FIRST_VIEW = {
  text: "Michael Jordan plays the sport of",
  target: null, // This is the id of the token to explain. Without one, it is the likeliest.
  layer: null, // Without one, the neurons of all layers are ranked together.
  neuron: null, // This is {layer, index}. Without one, it is the strongest that is listed.
  edits: [], // Each is {layer, index, scale}.
};

export const state = {
  view: FIRST_VIEW, // A link restores exactly this.
  earlierEdits: [], // Undo takes the last of these.
  word: null, // This is a word that the user asked to explain, in place of a listed token.
  // By the question's name, each is {busy, data, error}. While one is busy, its data is the answer before.
  replies: {},
};

const listeners = [];

export function onChange(listener) {
  listeners.push(listener);
}

function change(fields) {
  Object.assign(state, fields);
  for (const listener of listeners) listener();
}

export function setReply(name, reply) {
  change({ replies: { ...state.replies, [name]: reply } });
}

export function openView(view) {
  change({ view, earlierEdits: [], word: null });
}

/** The edits and the chosen neuron stay, so that they can be tried on another sentence. */
export function setText(text) {
  const target = text === state.view.text ? state.view.target : null;
  change({ view: { ...state.view, text, target }, word: null });
}

export function chooseTarget(target, word = null) {
  change({ view: { ...state.view, target, neuron: null }, word });
}

export function askForWord(word) {
  change({ word });
}

export function chooseLayer(layer) {
  change({ view: { ...state.view, layer, neuron: null } });
}

export function chooseNeuron({ layer, index }) {
  change({ view: { ...state.view, neuron: { layer, index } } });
}

/** A scale of 1 takes a neuron's edit away. */
export function scaleNeurons(neurons, scale) {
  if (neurons.every((neuron) => scaleOf(neuron) === scale)) return;
  const others = state.view.edits.filter((edit) => !neurons.some((neuron) => isSame(edit, neuron)));
  const added = scale === 1 ? [] : neurons.map(({ layer, index }) => ({ layer, index, scale }));
  change({
    view: { ...state.view, edits: [...others, ...added] },
    earlierEdits: [...state.earlierEdits, state.view.edits],
  });
}

export function undo() {
  if (!state.earlierEdits.length) return;
  change({ view: { ...state.view, edits: state.earlierEdits.at(-1) }, earlierEdits: state.earlierEdits.slice(0, -1) });
}

// What follows is worked out from the state.

export const dataOf = (name) => state.replies[name]?.data;
export const isBusy = (name) => Boolean(state.replies[name]?.busy);
export const isSame = (one, other) => one?.layer === other?.layer && one?.index === other?.index;
export const scaleOf = (neuron) => state.view.edits.find((edit) => isSame(edit, neuron))?.scale ?? 1;

export function listedNeurons() {
  const pushes = dataOf("pushes");
  const layer = pushes?.layers.find(({ name }) => name === state.view.layer);
  return (layer ?? pushes)?.neurons ?? [];
}

export function openNeuron() {
  return state.view.neuron ?? listedNeurons()[0];
}

/** The layer whose experts are shown: the chosen one, or else the open neuron's, or else the first mixture. */
export function mixtureLayer() {
  const mixtures = (dataOf("model")?.layers ?? []).filter((layer) => layer.is_mixture).map((layer) => layer.name);
  return [state.view.layer, openNeuron()?.layer, mixtures[0]].find((name) => mixtures.includes(name));
}
