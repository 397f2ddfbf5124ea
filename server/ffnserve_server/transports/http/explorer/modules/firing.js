// The table of each token's strongest neurons. It is one stop for the Tab key, and the arrow keys move within it.
import { byId, element, short } from "./dom.js";
import { heatTable } from "./heat.js";

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const idOf = (token, rank) => `neuron-${token}-${rank}`;

export const tabStop = () => byId("middle").querySelector("button[tabindex='0']");

export function moveTabStop(button) {
  tabStop().tabIndex = -1;
  button.tabIndex = 0;
}

export function followArrow(event) {
  const { token, rank } = event.target.dataset;
  if (!(event.key in ARROWS) || token === undefined) return;
  event.preventDefault();
  const [down, across] = ARROWS[event.key];
  byId(idOf(Number(token) + down, Number(rank) + across))?.focus();
}

function neuronButton({ firing, firstToken, silenced, neuron }, row, rank) {
  const token = firstToken + row;
  const index = firing.indices[row][rank];
  const value = short(firing.values[row][rank]);
  const properties = {
    id: idOf(token, rank),
    tabIndex: -1,
    className: silenced.includes(index) ? "silenced" : "",
    ariaLabel: `Neuron ${index} on token ${token}: ${value}`,
    ariaPressed: String(index === neuron?.index),
  };
  const button = element("button", properties, `#${index}\n${value}`);
  Object.assign(button.dataset, { token, rank, index });
  return button;
}

// The tab stop, the focus and the scrolling stay where they were in the table that this one replaces.
export function drawFiring(result) {
  const holder = byId("middle");
  const stopId = tabStop()?.id;
  const hadFocus = holder.contains(document.activeElement);
  const scrolled = holder.querySelector(".scroll")?.scrollTop;
  const { firing, firstToken } = result;
  const headings = firing.indices[0].map((_, rank) => (rank ? `${rank + 1}` : "top"));
  const content = (row, rank) => neuronButton(result, row, rank);
  holder.replaceChildren(...heatTable(firing.values, { headings, firstRow: firstToken, content }));

  const sameStop = stopId && byId(stopId);
  const stop = sameStop || byId(idOf(firstToken, 0));
  stop.tabIndex = 0;
  if (sameStop) holder.querySelector(".scroll").scrollTop = scrolled;
  if (hadFocus) stop.focus({ preventScroll: true });
}
