// One neuron: where it fires in the text, and what it says when it does.

import { byId, element, fill, signed, span, tinted, token, tokenItems, whenChanged } from "./elements.js";
import { chooseNeuron, dataOf, isBusy, scaleNeurons, scaleOf } from "./state.js";

export function nameOf({ layer, index, expert = null }) {
  const where = expert === "shared" ? " (shared\u00a0expert)" : ` (expert\u00a0${expert})`;
  return `Layer ${layer}, neuron ${index}${expert === null ? "" : where}`;
}

/** The buttons act on the neuron that the panel shows, and so do nothing while it waits for another. */
const shown = () => (isBusy("neuron") ? undefined : dataOf("neuron"));

byId("silence").onclick = () => {
  if (shown()) scaleNeurons([shown()], scaleOf(shown()) === 0 ? 1 : 0);
};

byId("scale-form").onsubmit = (event) => {
  event.preventDefault();
  if (shown()) scaleNeurons([shown()], byId("scale").valueAsNumber);
};

byId("find-form").onsubmit = (event) => {
  event.preventDefault();
  chooseNeuron({ layer: byId("find-layer").value, index: byId("find-index").valueAsNumber });
};

const drawLimits = whenChanged(
  () => [dataOf("model")],
  (model) => {
    if (!model) return;
    fill("find-layer", ...model.layers.map(({ name }) => element("option", {}, name)));
    Object.assign(byId("scale"), { min: -model.max_scale, max: model.max_scale });
  },
);

const drawBody = whenChanged(
  () => [dataOf("neuron")],
  (neuron) => {
    fill("neuron-name", neuron ? nameOf(neuron) : "One neuron");
    if (!neuron) return fill("neuron-body");
    fill(
      "neuron-body",
      element("h3", {}, "Its activation on each token"),
      element("ol", { id: "activations", className: "tokens heat scroll" }, ...heat(neuron)),
      element("h3", {}, "When positive, it promotes"),
      element("ol", { id: "promotes", className: "tokens" }, ...tokenItems(neuron.promotes)),
      element("h3", {}, "When negative, it promotes"),
      element("ol", { id: "suppresses", className: "tokens" }, ...tokenItems(neuron.suppresses)),
    );
  },
);

function heat({ tokens, activations }) {
  // A model's first token often has activations far larger than any other's, so it does not set the scale.
  const full = Math.max(...activations.slice(1).map(Math.abs), 0) || Math.abs(activations[0]) || 1;
  const cell = (text, value) => tinted(element("li", {}, token(text), span(signed(value), "value")), value / full);
  return tokens.map((text, place) => cell(text, activations[place]));
}

export function drawNeuron() {
  drawLimits();
  drawBody();
  for (const button of byId("scale-form").querySelectorAll("button")) button.ariaDisabled = String(!shown());
  const action = dataOf("neuron") && scaleOf(dataOf("neuron")) === 0 ? "Restore it" : "Silence it everywhere";
  if (byId("silence").textContent !== action) fill("silence", action);
}
