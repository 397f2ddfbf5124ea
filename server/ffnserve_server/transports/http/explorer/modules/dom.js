// Text reaches the page only as text nodes and properties, so nothing that a user or a model supplies becomes markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const note = (text) => element("p", { className: "note" }, text);

export const fill = (id, ...children) => byId(id).replaceChildren(...children);

// An empty text hides the element. An unchanged one is left alone, so that a screen reader does not repeat it.
export function say(id, text) {
  const target = byId(id);
  if (target.textContent !== text) target.textContent = text;
  target.hidden = !text;
}

// It keeps three digits, or up to six if rounding would turn whole ones into zeros.
export function short(value) {
  const size = Math.abs(value);
  if (size >= 1e6) return value.toExponential(2);
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

export const signed = (value) => (value > 0 ? "+" : "") + short(value);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
