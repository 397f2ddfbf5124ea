// The pieces that the panels are built from. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Replaces an element's children. If one of them had the focus, the new one with the same id gets it. */
export function fill(id, ...children) {
  const parent = byId(id);
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  const { scrollTop } = parent;
  parent.replaceChildren(...children);
  parent.scrollTop = scrollTop;
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

/** Gives a function that calls `draw` only when what it is drawn from has changed, so that no click is lost. */
export function whenChanged(inputs, draw) {
  let last;
  return () => {
    const now = inputs();
    if (last?.every((value, place) => value === now[place])) return;
    last = now;
    draw(...now);
  };
}

/** Spaces and line ends are part of a token, so they are made visible. */
export function token(text) {
  const visible = text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\r", "␍").replaceAll("\t", "→");
  // The bytes of a split character are set small, and may wrap.
  const part = (piece, place) => (place % 2 ? element("small", {}, piece.replaceAll("\u00a0", " ")) : piece);
  const parts = visible.split(/(⟨[0-9A-F]{2}(?:\u00a0[^⟩]*)?⟩)/).map(part);
  return element("span", { className: "token" }, ...(visible ? parts : ["∅"]));
}

export const tokenItems = (texts) => texts.map((text) => element("li", {}, token(text)));
export const span = (text, className = "") => element("span", { className }, text);
export const note = (text) => element("p", { className: "note" }, text);
export const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;

export function percent(probability) {
  if (probability < 0.00005) return "<0.01%";
  return `${(100 * probability).toFixed(probability < 0.01 ? 2 : 1)}%`;
}

/** A bar from zero to `value`, on an axis that spans zero and all of `values`. */
export function bar(value, values) {
  const low = Math.min(0, ...values);
  const range = Math.max(0, ...values) - low || 1;
  const filled = element("i", { className: value < 0 ? "negative" : "" });
  filled.style.left = `${(100 * (Math.min(value, 0) - low)) / range}%`;
  filled.style.width = `${(100 * Math.abs(value)) / range}%`;
  return element("span", { className: "bar" }, filled);
}

/** Colours a cell red for a positive share of the full scale, and blue for a negative one. */
export function tinted(cell, share) {
  cell.style.background = `rgb(var(${share < 0 ? "--against" : "--for"}) / ${0.6 * Math.min(1, Math.abs(share))})`;
  return cell;
}

/** A line of a list from which one is chosen. The list is one stop for Tab, and the arrow keys move within it. */
export function choice(name, value, checked, onchange, ...cells) {
  const radio = element("input", { type: "radio", id: `${name}-${value}`, name, checked, onchange });
  return element("label", { className: "line" }, radio, ...cells);
}
