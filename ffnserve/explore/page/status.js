// The model's name, the signs of waiting, and what went wrong.

import { byId, fill, whenChanged } from "./elements.js";
import { askAgainWhatFailed } from "./requests.js";
import { dataOf, dismiss, isBusy, isForAnotherModel, listing, state, switchModel } from "./state.js";

// While a question waits, the elements that show its last answer are dimmed.
const SHOWN_IN = {
  prediction: ["tokens", "likeliest"],
  neuron: ["neuron-name", "neuron-body"],
  experts: ["experts"],
  outcome: ["comparison", "python", "summary"],
};

byId("retry").onclick = askAgainWhatFailed;
byId("dismiss").onclick = dismiss;
byId("switch-model").onclick = () => switchModel();

const drawName = whenChanged(
  () => [dataOf("model")?.name],
  (name) => {
    if (!name) return;
    fill("model-name", name);
    document.title = `Inside ${name}`;
  },
);

const drawBusy = whenChanged(
  () => [Object.keys(state.replies).some(isBusy)],
  (busy) => fill("busy", busy ? "Working…" : ""),
);

function problem() {
  if (isForAnotherModel()) {
    const [made, runs] = [state.view.model.name, dataOf("model").name];
    const now = made === runs ? "other weights under that name" : runs;
    return { error: `This view was made for ${made}, but the server runs ${now}. None of it is applied.` };
  }
  if (state.notice) return { error: state.notice };
  return Object.values(state.replies).find((reply) => reply.error && !state.dismissed.includes(reply));
}

const drawProblem = whenChanged(
  () => [problem()?.error, Boolean(problem()?.mayPass), isForAnotherModel()],
  (error, mayPass, isForAnother) => {
    byId("problem").hidden = !error;
    byId("retry").hidden = !mayPass;
    byId("dismiss").hidden = isForAnother;
    byId("switch-model").hidden = !isForAnother;
    fill("problem-text", error ?? "");
  },
);

export function drawStatus() {
  drawName();
  drawBusy();
  drawProblem();
  byId("layers").ariaBusy = String(isBusy("pushes") || isBusy("attribution-map"));
  byId("neurons").ariaBusy = String(isBusy(listing()));
  for (const [name, ids] of Object.entries(SHOWN_IN)) {
    for (const id of ids) byId(id).ariaBusy = String(isBusy(name));
  }
}
