// The model's name, the signs of waiting, and what went wrong.

import { byId, fill, whenChanged } from "./elements.js";
import { askAgainWhatFailed } from "./requests.js";
import { FIRST_VIEW, dataOf, isBusy, openView, state } from "./state.js";

// While a question waits, the elements that show its last answer are dimmed.
const SHOWN_IN = {
  prediction: ["tokens", "likeliest"],
  pushes: ["layers", "neurons"],
  neuron: ["neuron-name", "neuron-body"],
  experts: ["experts"],
  outcome: ["comparison", "python", "summary"],
};

byId("retry").onclick = askAgainWhatFailed;
byId("start-over").onclick = () => openView(FIRST_VIEW);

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

const drawProblem = whenChanged(
  () => {
    const failed = Object.values(state.replies).find((reply) => reply.error);
    return [failed?.error, Boolean(failed?.mayPass)];
  },
  (error, mayPass) => {
    byId("problem").hidden = !error;
    byId("retry").hidden = !mayPass;
    byId("start-over").hidden = mayPass;
    fill("problem-text", error ?? "");
  },
);

export function drawStatus() {
  drawName();
  drawBusy();
  drawProblem();
  for (const [name, ids] of Object.entries(SHOWN_IN)) {
    for (const id of ids) byId(id).ariaBusy = String(isBusy(name));
  }
}
