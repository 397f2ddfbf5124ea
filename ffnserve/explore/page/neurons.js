// The strongest neurons, by direct push or by attribution.

import { bar, byId, choice, element, fill, note, signed, span, token, whenChanged } from "./elements.js";
import { nameOf } from "./neuron.js";
import {
  byAttribution,
  chooseNeuron,
  dataOf,
  effectOf,
  isBusy,
  isSame,
  listedNeurons,
  listing,
  openNeuron,
  scaleNeurons,
  scaleOf,
  state,
} from "./state.js";

const strength = (neuron) => neuron.push ?? neuron.attribution;
const keyOf = ({ layer, index, position }) => [layer, index, position].filter((part) => part !== undefined).join("-");
const helping = () => listedNeurons().filter((neuron) => strength(neuron) > 0);

byId("silence-all").onclick = () => {
  if (!isBusy(listing())) scaleNeurons(helping(), 0);
};

const drawList = whenChanged(
  () => [dataOf(listing()), state.view.layer, state.view.position, state.view.neuron, state.view.edits],
  (reply, layer, position) => {
    const neurons = listedNeurons();
    const lines = neurons.map((neuron) => neuronLine(neuron, neurons.map(strength)));
    fill("neuron-list", ...(reply && !lines.length ? [note("No neuron here moves this token.")] : lines));
    const at = dataOf("attribution-map")?.tokens[position];
    const isKnown = dataOf("model")?.layers.some(({ name }) => name === layer);
    const where = [...(isKnown ? [` in layer ${layer}`] : []), ...(at === undefined ? [] : [" at ", token(at)])];
    fill("neurons-where", ...(where.length ? where : [byAttribution() ? " matter most" : " push it most"]));
    byId("silence-all").hidden = !helping().length;
    fill("silence-all", `Silence the top ${helping().length}`);
  },
);

/** Measurements arrive a few at a time. They are written into the lines as these stand, so that no click is lost. */
function drawMeasured() {
  if (!byAttribution() || isBusy("attributions")) return;
  for (const neuron of listedNeurons()) {
    const effect = effectOf(neuron);
    const text = effect === undefined ? "…" : signed(effect);
    const cell = byId(`measured-${keyOf(neuron)}`);
    if (cell.textContent !== text) cell.textContent = text;
  }
}

function cellsOf(neuron, values) {
  if (!byAttribution()) return [span(nameOf(neuron), "name"), bar(neuron.push, values), span(signed(neuron.push))];
  const name = element("span", { className: "name" }, `${nameOf(neuron)} at `, token(neuron.token));
  name.title = `At position ${neuron.position}`;
  const measured = element("span", { id: `measured-${keyOf(neuron)}`, className: "measured" }, "…");
  return [name, span(signed(neuron.attribution), "estimate"), measured];
}

function neuronLine(neuron, values) {
  const key = keyOf(neuron);
  const isOpen = isSame(neuron, openNeuron());
  const line = choice("neuron", key, isOpen, () => chooseNeuron(neuron), ...cellsOf(neuron, values));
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
    ariaLabel: `${action} ${nameOf(neuron)}${byAttribution() ? ` at token ${neuron.position}` : ""}`,
    tabIndex: isOpen ? 0 : -1,
    onclick: () => scaleNeurons([neuron], isSilenced ? 1 : 0),
  };
  const className = isSilenced ? "neuron silenced" : "neuron";
  return element("div", { className }, line, element("button", properties, action));
}

export function drawNeurons() {
  byId("neuron-list").classList.toggle("attributed", byAttribution());
  for (const id of ["neuron-columns", "estimate-note"]) byId(id).hidden = !byAttribution();
  drawList();
  drawMeasured();
}
