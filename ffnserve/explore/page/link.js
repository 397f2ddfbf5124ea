// A view as the fragment of a URL, such as #text=Hello&target=11&layer=8&neuron=8:17&edits=8:17:0,9:5:2.5

import { FIRST_VIEW } from "./state.js";

export function toFragment({ text, target, layer, neuron, edits }) {
  const fields = new URLSearchParams({ text });
  if (target !== null) fields.set("target", target);
  if (layer !== null) fields.set("layer", layer);
  if (neuron) fields.set("neuron", `${neuron.layer}:${neuron.index}`);
  if (edits.length) fields.set("edits", edits.map((edit) => `${edit.layer}:${edit.index}:${edit.scale}`).join(","));
  return `#${fields}`.replaceAll("%3A", ":").replaceAll("%2C", ",");
}

/** Nothing is dropped here. What makes no sense goes to the server, whose refusal the page shows. */
export function fromFragment(fragment) {
  const fields = new URLSearchParams(fragment.slice(1));
  const read = (name, parse) => (fields.has(name) ? parse(fields.get(name)) : FIRST_VIEW[name]);
  return {
    text: read("text", String),
    target: read("target", toNumber),
    layer: read("layer", String),
    neuron: read("neuron", toNeuron),
    edits: read("edits", (list) => list.split(",").filter(Boolean).map(toEdit)),
  };
}

function toNumber(text = "") {
  return text.trim() && Number.isFinite(Number(text)) ? Number(text) : text;
}

function toNeuron(text) {
  const [layer, index] = text.split(":");
  return { layer, index: toNumber(index) };
}

function toEdit(text) {
  return { ...toNeuron(text), scale: toNumber(text.split(":")[2]) };
}
