// The list of models is read before each run, so that the page follows a server that restarts or is updated.
import { PassingError, ask } from "./api.js";
import { currentLayer, currentModel, forgetNeurons, state } from "./state.js";

const FIRST_CHOICE = "facts";

export async function readModels(signal) {
  const { models, failed } = await ask("v1/models", signal);
  Object.assign(state, { models, failed, needsKey: false });
  if (!currentModel()) forgetNeurons();
  if (!models.length) throw new PassingError("The server has no model loaded.");

  state.modelName ??= (models.find(({ name }) => name === FIRST_CHOICE) ?? models[0]).name;
  const model = currentModel();
  if (!model) throw new Error(`Model "${state.modelName}" is no longer served. Choose another.`);
  if (state.fingerprint && state.fingerprint !== model.fingerprint) {
    forgetNeurons();
    state.notice = `Model "${model.name}" was replaced on the server. The page runs the new version, with no edits.`;
  }
  state.fingerprint = model.fingerprint;
  if (!currentLayer()) {
    if (state.layerName !== null) state.notice += ` This model has no layer ${state.layerName}, so its first is shown.`;
    chooseLayer(model.layers[0].name);
  }
}

export function chooseModel(name) {
  Object.assign(state, { modelName: name, fingerprint: null });
  chooseLayer((currentLayer() ?? currentModel().layers[0]).name);
}

export function chooseLayer(name) {
  state.layerName = name;
  forgetNeurons();
}
