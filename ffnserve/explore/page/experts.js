// The experts that each token took in one layer of a mixture.

import { byId, element, fill, tinted, token, whenChanged } from "./elements.js";
import { dataOf } from "./state.js";

export const drawExperts = whenChanged(
  () => [dataOf("experts")],
  (experts) => {
    byId("experts").hidden = !experts;
    if (!experts) return;
    const heaviest = Math.max(...experts.weights.flat());
    const cell = (index, weight) =>
      tinted(element("td", {}, element("b", {}, `Expert ${index}`), ` ${weight.toFixed(2)}`), weight / heaviest);
    const row = (text, place) => {
      const cells = experts.indices[place].map((index, rank) => cell(index, experts.weights[place][rank]));
      return element("tr", {}, element("th", { scope: "row" }, token(text)), ...cells);
    };
    fill("experts-where", ` in layer ${experts.layer}`);
    fill("expert-table", element("table", {}, ...experts.tokens.map(row)));
  },
);
