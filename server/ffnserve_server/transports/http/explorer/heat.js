// Heat maps. Text reaches the page only through `element`, which never reads it as markup.

const NEGATIVE = [33, 102, 172], ZERO = [240, 240, 240], POSITIVE = [190, 60, 20];
const MOST_CELLS_WITH_NUMBERS = 8;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const short = (value) => String(Number(value.toPrecision(3)));

function colour(value, limit) {
  const share = Math.abs(value) / limit, end = value < 0 ? NEGATIVE : POSITIVE;
  return ZERO.map((start, channel) => Math.round(start + share * (end[channel] - start)));
}

const largest = (rows) => rows.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;

function legend(limit, note = "") {
  return element("div", { className: "legend" }, short(-limit), element("i"), short(limit), element("span", {}, note));
}

// `content(row, column)` is what a cell shows.
export function heatTable(rows, headings, content = (row, column) => short(rows[row][column])) {
  const limit = largest(rows);
  const cell = (value, row, column) => {
    const made = element("td", {}, content(row, column));
    made.style.background = `rgb(${colour(value, limit)})`;
    made.style.color = Math.abs(value) > 0.8 * limit ? "white" : "black";
    return made;
  };
  const numbered = rows.length > 1;
  const line = (label, cells) => element("tr", {}, ...(numbered ? [element("th", { scope: "row" }, label)] : []), ...cells);
  const head = line("token", headings.map((text) => element("th", { scope: "col" }, text)));
  const body = rows.map((values, row) => line(row, values.map((value, column) => cell(value, row, column))));
  return [element("div", { className: "scroll" }, element("table", {}, head, ...body)), legend(limit)];
}

export function heatMap(rows, headings, axes = ["token", "channel"]) {
  const width = rows[0].length, limit = largest(rows);
  if (width <= MOST_CELLS_WITH_NUMBERS) return heatTable(rows, headings ?? [...rows[0].keys()]);
  const size = rows.length > 1 ? `${rows.length} ${axes[0]}s by ${width} ${axes[1]}s` : `${width} ${axes[1]}s`;
  const canvas = element("canvas", { width, height: rows.length, role: "img", className: rows.length > 1 ? "" : "strip" });
  canvas.ariaLabel = `Heat map of ${size}, up to ${short(limit)} in size`;
  const pixels = Uint8ClampedArray.from(rows.flat().flatMap((value) => [...colour(value, limit), 255]));
  canvas.getContext("2d").putImageData(new ImageData(pixels, width), 0, 0);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY / canvas.clientHeight) * rows.length);
    const column = Math.floor((offsetX / canvas.clientWidth) * width);
    canvas.title = `${axes[0]} ${row}, ${axes[1]} ${column}: ${short(rows[row]?.[column] ?? 0)}`;
  };
  return [canvas, legend(limit, size)];
}
