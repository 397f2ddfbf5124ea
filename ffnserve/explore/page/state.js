// All that the page knows. Only the functions here change it, and each change is announced to the listeners.

export const FIRST_VIEW = {
  model: null, // This is the {name, fingerprint} that the ids below belong to. Without one, it is the server's.
  text: "Michael Jordan plays the sport of",
  target: null, // This is the id of the token to explain. Without one, it is the likeliest.
  by: "push", // Neurons are ranked by this, or by "attribution".
  layer: null, // Without one, the neurons of all layers are ranked together.
  position: null, // Likewise for the tokens, when ranking by attribution.
  neuron: null, // This is {layer, index, position}. Without one, it is the strongest that is listed.
  edits: [], // Each is {layer, index, scale, position}. Without a position, it applies at every token.
};

export const state = {
  view: FIRST_VIEW, // A link restores exactly this.
  earlierEdits: [], // Undo takes the last of these.
  word: null, // This is a word that the user asked to explain, in place of a listed token.
  // By the question's name, each is {busy, data, error}. While one is busy, its data is the answer before.
  replies: {},
  effects: {}, // The measured effects of silencing, by effectKey.
  notice: null, // This says why the page did not do all that it was asked.
  dismissed: [], // These failed replies are no longer shown.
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

export function openView(view, notice = null) {
  change({ view, earlierEdits: [], word: null, notice });
}

/** Ties a view that names no model to the server's. */
export function pinModel() {
  const model = dataOf("model");
  if (!model || state.view.model) return;
  change({ view: { ...state.view, model: { name: model.name, fingerprint: model.fingerprint } } });
}

/** The text is all that means the same to another model. */
export function switchModel(text = state.view.text) {
  const { name, fingerprint } = dataOf("model");
  openView({ ...FIRST_VIEW, model: { name, fingerprint }, text, by: state.view.by });
}

export function dismiss() {
  change({ notice: null, dismissed: Object.values(state.replies).filter((reply) => reply.error) });
}

/** The edits and the chosen neuron stay, so that they can be tried on another sentence. Positions cannot. */
export function setText(text) {
  const { view } = state;
  if (isForAnotherModel()) return switchModel(text);
  if (text === view.text) {
    const isRefused = state.replies.prediction?.error && !state.replies.prediction.mayPass;
    return change({ view: { ...view, target: isRefused ? null : view.target }, word: null, notice: null });
  }
  const everywhere = (edits) => edits.filter((edit) => edit.position === undefined);
  const edits = everywhere(view.edits);
  const neuron = view.neuron && { layer: view.neuron.layer, index: view.neuron.index };
  change({
    view: { ...view, text, target: null, position: null, neuron, edits },
    earlierEdits: state.earlierEdits.map(everywhere),
    word: null,
    notice: edits.length < view.edits.length ? "Edits at one token stay with their text. Back returns to them." : null,
  });
}

export function chooseTarget(target, word = null) {
  change({ view: { ...state.view, target, neuron: null }, word });
}

export function chooseRanking(by) {
  change({ view: { ...state.view, by, position: null, neuron: null } });
}

export function addEffects(neurons, effects) {
  const measured = effects.map((effect, place) => [effectKey(neurons[place]), effect]);
  change({ effects: { ...state.effects, ...Object.fromEntries(measured) } });
}

export function askForWord(word) {
  change({ word });
}

export function chooseLayer(layer, position = null) {
  change({ view: { ...state.view, layer, position, neuron: null } });
}

export function chooseNeuron({ layer, index, position }) {
  change({ view: { ...state.view, neuron: { layer, index, position } } });
}

/** A scale of 1 takes a neuron's edit away. */
export function scaleNeurons(neurons, scale) {
  if (neurons.every((neuron) => scaleOf(neuron) === scale)) return;
  const others = state.view.edits.filter((edit) => !neurons.some((neuron) => isSame(edit, neuron)));
  const added = scale === 1 ? [] : neurons.map(({ layer, index, position }) => ({ layer, index, scale, position }));
  const edits = [...others, ...added];
  const limit = dataOf("model")?.max_edits;
  if (added.length && edits.length > limit) {
    return change({ notice: `That would make ${edits.length} edits, and a view can have ${limit}. Remove some first.` });
  }
  change({ view: { ...state.view, edits }, earlierEdits: [...state.earlierEdits, state.view.edits], notice: null });
}

export function undo() {
  if (!state.earlierEdits.length) return;
  change({ view: { ...state.view, edits: state.earlierEdits.at(-1) }, earlierEdits: state.earlierEdits.slice(0, -1) });
}

// What follows is worked out from the state.

export const dataOf = (name) => state.replies[name]?.data;
export const isBusy = (name) => Boolean(state.replies[name]?.busy);
export const isSame = (one, other) => ["layer", "index", "position"].every((key) => one?.[key] === other?.[key]);
export const byAttribution = () => state.view.by === "attribution";
/** The question whose reply lists the neurons. */
export const listing = () => (byAttribution() ? "attributions" : "pushes");
export const effectOf = (neuron) => state.effects[effectKey(neuron)];
export const scaleOf = (neuron) => state.view.edits.find((edit) => isSame(edit, neuron))?.scale ?? 1;

function effectKey({ layer, index, position }) {
  const { model, text, target } = state.view;
  return JSON.stringify([model?.fingerprint, text, target, layer, index, position]);
}

export function isForAnotherModel() {
  return Boolean(state.view.model && dataOf("model") && state.view.model.fingerprint !== dataOf("model").fingerprint);
}

export function listedNeurons() {
  if (byAttribution()) return dataOf("attributions")?.neurons ?? [];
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
