// A view as the fragment of a URL, such as
// #model=gpt2:0123456789ab&text=Hello&target=11&by=attribution&layer=8&position=0&edits=8:17:0@0,9:5:2.5&end

import { FIRST_VIEW } from "./state.js";

const at = ({ position }) => (position === undefined ? "" : `@${position}`);

export function toFragment({ model, text, target, by, layer, position, neuron, edits }) {
  const fields = new URLSearchParams(model ? { model: `${model.name}:${model.fingerprint}`, text } : { text });
  if (target !== null) fields.set("target", target);
  if (by !== FIRST_VIEW.by) fields.set("by", by);
  if (layer !== null) fields.set("layer", layer);
  if (position !== null) fields.set("position", position);
  if (neuron) fields.set("neuron", `${neuron.layer}:${neuron.index}${at(neuron)}`);
  if (edits.length) fields.set("edits", edits.map((edit) => `${edit.layer}:${edit.index}:${edit.scale}${at(edit)}`));
  // A link that is cut off may still read well, as 2 does for 2.5. So one that names its model also marks its end.
  return `#${fields}${model ? "&end" : ""}`.replace(/%(3A|2C|40)/g, decodeURIComponent);
}

/** Gives {view, problem}. Of a damaged link, only the text is kept. The server checks what depends on the model. */
export function fromFragment(fragment) {
  const fields = new URLSearchParams(fragment.slice(1));
  const text = fields.get("text") ?? FIRST_VIEW.text;
  const damaged = (how) => ({
    view: { ...FIRST_VIEW, text },
    problem: `This link ${how}, so none of its choices or edits is applied. Copy the whole link again.`,
  });
  if (fields.has("model") && !fields.has("end")) return damaged("is cut off");
  const view = { ...FIRST_VIEW, text };
  for (const [name, parse] of Object.entries(PARSERS)) {
    if (!fields.has(name)) continue;
    view[name] = parse(fields.get(name));
    if (view[name] === undefined) return damaged(`is cut off or damaged at "${name}"`);
  }
  return { view, problem: null };
}

// Each gives undefined for what it cannot read.
const PARSERS = {
  model: (text) => matching(/^(.*):(\w+)$/s, text, (name, fingerprint) => ({ name, fingerprint })),
  target: toCount,
  by: (text) => ["push", "attribution"].find((by) => by === text),
  layer: (text) => text || undefined,
  position: toCount,
  neuron: (text) =>
    matching(/^([^:]+):(\d+)(?:@(\d+))?$/, text, (layer, index, position) => ({
      layer,
      index: toCount(index),
      position: toCount(position),
    })),
  edits: (text) => {
    const edits = text.split(",").map(toEdit);
    return edits.includes(undefined) ? undefined : edits;
  },
};

function matching(pattern, text, make) {
  const found = pattern.exec(text);
  return found ? make(...found.slice(1)) : undefined;
}

function toCount(text = "") {
  return matching(/^(\d+)$/, text, Number);
}

function toEdit(text) {
  return matching(/^([^:]+):(\d+):(-?\d*\.?\d+(?:e[-+]?\d+)?)(?:@(\d+))?$/, text, (layer, index, scale, position) => ({
    layer,
    index: toCount(index),
    scale: Number(scale),
    position: toCount(position),
  }));
}
