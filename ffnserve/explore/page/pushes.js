// How far each layer, and each of the strongest neurons, pushes the chosen token.

import { bar, byId, choice, element, fill, note, signed, span, token, whenChanged } from "./elements.js";
import { nameOf } from "./neuron.js";
import {
  chooseLayer,
  chooseNeuron,
  dataOf,
  isBusy,
  isSame,
  listedNeurons,
  openNeuron,
  scaleNeurons,
  scaleOf,
  state,
} from "./state.js";

const pushingFor = () => listedNeurons().filter((neuron) => neuron.push > 0);

byId("silence-all").onclick = () => {
  if (!isBusy("pushes")) scaleNeurons(pushingFor(), 0);
};

const drawLayers = whenChanged(
  () => [dataOf("pushes"), state.view.layer],
  (pushes, chosen) => {
    fill("layers-token", pushes ? token(pushes.token) : "it");
    const isListed = pushes?.layers.some(({ name }) => name === chosen);
    fill("neurons-where", isListed ? ` in layer ${chosen}` : " push it most");
    if (!pushes) return fill("layer-list");
    const values = pushes.layers.map((layer) => layer.push);
    const total = signed(values.reduce((sum, value) => sum + value));
    const line = ({ name, push }) => {
      const cells = [span(`Layer ${name}`), bar(push, values), span(signed(push))];
      return choice("layer", name, name === chosen, () => chooseLayer(name), ...cells);
    };
    const all = choice("layer", "all", !isListed, () => chooseLayer(null), span("All layers"), span(""), span(total));
    fill("layer-list", all, ...pushes.layers.map(line));
  },
);

const drawNeurons = whenChanged(
  () => [dataOf("pushes"), state.view.layer, state.view.neuron, state.view.edits],
  (pushes) => {
    const neurons = listedNeurons();
    const values = neurons.map((neuron) => neuron.push);
    const lines = neurons.map((neuron) => neuronLine(neuron, values));
    fill("neuron-list", ...(pushes && !lines.length ? [note("No neuron here moves this token.")] : lines));
    byId("silence-all").hidden = !pushingFor().length;
    fill("silence-all", `Silence the top ${pushingFor().length}`);
  },
);

function neuronLine(neuron, values) {
  const key = `${neuron.layer}-${neuron.index}`;
  const cells = [span(nameOf(neuron), "name"), bar(neuron.push, values), span(signed(neuron.push))];
  const line = choice("neuron", key, isSame(neuron, openNeuron()), () => chooseNeuron(neuron), ...cells);
  // In one column, the neuron's panel is off the screen. The arrow keys must not scroll away from the list.
  line.onclick = (event) => {
    const isBelow = byId("neuron").offsetWidth === byId("layers").offsetWidth;
    if (event.detail && isBelow) byId("neuron").scrollIntoView({ block: "nearest", behavior: "smooth" });
  };
  const isSilenced = scaleOf(neuron) === 0;
  const action = isSilenced ? "Restore" : "Silence";
  const properties = {
    type: "button",
    id: `toggle-${key}`,
    ariaLabel: `${action} ${nameOf(neuron)}`,
    tabIndex: isSame(neuron, openNeuron()) ? 0 : -1,
    onclick: () => scaleNeurons([neuron], isSilenced ? 1 : 0),
  };
  const className = isSilenced ? "neuron silenced" : "neuron";
  return element("div", { className }, line, element("button", properties, action));
}

export function drawPushes() {
  drawLayers();
  drawNeurons();
}
