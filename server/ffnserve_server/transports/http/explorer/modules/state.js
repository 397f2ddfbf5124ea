// All that the page knows is in `state`. Event handlers change it, and the page is then drawn from it.

export const TOKENS_PER_PAGE = 32;

export const state = {
  // These are what the server last listed.
  models: [],
  failed: [],

  // These are the user's choices.
  key: "",
  modelName: null,
  fingerprint: null, // This is the version of the model that `neuron` and `silenced` refer to.
  layerName: null,
  part: "block",
  sequence: 0,
  firstToken: 0,
  neuron: null,
  silenced: [],
  language: "curl",

  // `origin` is "sample", "text", "file", or "missing", in which case `problem` says why. `label` names the vectors for
  // the user. `text` is what the box holds, which is nothing if they are too many for it. `sequences` is
  // [sequence][token][channel], or null until the text is read. Other vectors are always another object.
  input: { origin: "sample", label: "", text: "", sequences: null },

  // These are how the latest run is going.
  running: null, // This is its AbortController, until it ends.
  result: null,
  error: "",
  notice: "",
  needsKey: false,
};

export const currentModel = () => state.models.find(({ name }) => name === state.modelName);

export const currentLayer = () => currentModel()?.layers.find(({ name }) => name === state.layerName);

// A layer that lacks the chosen part runs its first. The choice is kept for the next layer that has it.
export function currentPart() {
  const parts = currentLayer()?.parts ?? [state.part];
  return parts.includes(state.part) ? state.part : parts[0];
}

export const missingInput = (problem) => ({ origin: "missing", label: "", text: "", sequences: null, problem });

export function setInput(input) {
  Object.assign(state, { input, sequence: 0, firstToken: 0 });
}

// A neuron's number means nothing in another layer, or in another version of the model.
export function forgetNeurons() {
  Object.assign(state, { neuron: null, silenced: [] });
}
