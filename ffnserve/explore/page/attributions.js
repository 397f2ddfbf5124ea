// The choice of ranking, and the picture of layers by tokens that shows where the chosen token is recalled.

import { byId, element, fill, signed, tinted, token, whenChanged } from "./elements.js";
import { byAttribution, chooseLayer, chooseRanking, dataOf, state } from "./state.js";

const WIDE_CELLS = 7; // With more tokens than this, a cell has no room for its number.
const map = byId("map");
const layerNames = () => dataOf("attribution-map").layers.map(({ name }) => name);

for (const by of ["push", "attribution"]) byId(`by-${by}`).onchange = () => chooseRanking(by);

/** Row 0 and column 0 are the headings, which stand for all layers and for all tokens. */
function choose(row, column) {
  const cell = map.rows[row]?.cells[column];
  if (!cell) return;
  chooseLayer(row ? layerNames()[row - 1] : null, column ? column - 1 : null);
  cell.focus();
}

map.onclick = (event) => {
  const cell = event.target.closest("td, th");
  if (cell) choose(cell.parentElement.rowIndex, cell.cellIndex);
};

// The picture is one stop for Tab, and the choice follows the focus, as it does in the lists.
map.onkeydown = (event) => {
  const { cellIndex: column, parentElement: line } = event.target;
  const row = line.rowIndex;
  const next = {
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    Home: [row, 0],
    End: [row, line.cells.length - 1],
    Enter: [row, column],
  }[event.key];
  if (!next || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(...next);
};

const drawHeading = whenChanged(
  () => [(dataOf("pushes") ?? dataOf("attribution-map"))?.token, byAttribution(), dataOf("model")],
  (target, isTotal, model) => {
    fill("layers-token", target === undefined ? "it" : token(target));
    byId(isTotal ? "by-attribution" : "by-push").checked = true;
    byId("total").hidden = !isTotal;
    byId("direct").hidden = isTotal;
    byId("layers").style.setProperty("--layers", (model?.layers.length ?? 0) + 1);
  },
);

const drawMap = whenChanged(
  () => [dataOf("attribution-map")],
  (reply) => {
    fill("map-note");
    if (!reply) return fill("map");
    const { tokens, layers } = reply;
    // The last layer often holds every likely token back, and by far more than any cell helps. It would pale the rest.
    const values = layers.flatMap(({ cells }) => cells);
    const full = values.reduce((a, b) => Math.max(a, b), 0) || -values.reduce((a, b) => Math.min(a, b), 0);
    const isLong = tokens.length > WIDE_CELLS;
    const part = (tag, label, properties, ...children) =>
      element(tag, { tabIndex: -1, title: label, ariaLabel: label, ...properties }, ...children);
    const heading = (text, place) => part("th", `Token ${place}, ${text}`, { scope: "col" }, token(text));
    const row = ({ name, cells }) => {
      const cell = (value, place) => {
        const label = `Layer ${name} at token ${place}, ${tokens[place]}: ${signed(value)}`;
        return tinted(part("td", label, {}, isLong ? "" : signed(value)), value / (full || 1));
      };
      return element("tr", {}, part("th", `Layer ${name}`, { scope: "row" }, name), ...cells.map(cell));
    };
    const corner = part("th", "All layers and tokens", {}, "All");
    map.classList.toggle("long", isLong);
    fill("map", element("tr", {}, corner, ...tokens.map(heading)), ...layers.map(row));
    const count = dataOf("model").top_k;
    const scale = `The colour is full at ±${full.toFixed(2)}.`;
    fill("map-note", `Each row is a layer, and a cell adds up its ${count} strongest neurons. ${scale}`);
  },
);

const drawChosen = whenChanged(
  () => [dataOf("attribution-map"), state.view.layer, state.view.position],
  (reply, layer, position) => {
    if (!reply) return;
    const before = map.querySelector("[aria-selected]");
    if (before) Object.assign(before, { ariaSelected: null, tabIndex: -1 });
    const { cells } = map.rows[layerNames().indexOf(layer) + 1];
    Object.assign(cells[(position ?? -1) + 1] ?? cells[0], { ariaSelected: "true", tabIndex: 0 });
  },
);

export function drawAttributions() {
  drawHeading();
  drawMap();
  drawChosen();
}
