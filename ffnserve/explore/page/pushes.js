// How far each layer pushes the chosen token.

import { bar, choice, fill, signed, span, whenChanged } from "./elements.js";
import { chooseLayer, dataOf, state } from "./state.js";

export const drawPushes = whenChanged(
  () => [dataOf("pushes"), state.view.layer],
  (pushes, chosen) => {
    const isListed = pushes?.layers.some(({ name }) => name === chosen);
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
