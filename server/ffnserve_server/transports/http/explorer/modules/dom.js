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

export const short = (value) => String(Number(value.toPrecision(3)));

export const signed = (value) => (value > 0 ? "+" : "") + short(value);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
