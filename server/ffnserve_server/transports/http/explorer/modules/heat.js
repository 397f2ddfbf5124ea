// Heat maps: a table of numbers for narrow rows, and for wide ones a picture with its largest values listed below.
import { heatCanvas } from "./canvas.js";
import { colourOf, isDark, legend, scaleOf } from "./colours.js";
import { counted, element, note, short, signed } from "./dom.js";

const MOST_COLUMNS_IN_A_TABLE = 8;

// `firstRow` is the number of the first row, or null for a lone vector. `content(row, column)` is what a cell shows.
export function heatTable(rows, { headings, firstRow, content = (row, column) => short(rows[row][column]) }) {
  const scale = scaleOf(rows);
  const cell = (value, row, column) => {
    const made = element("td", {}, content(row, column));
    const colour = colourOf(value, scale);
    made.style.background = `rgb(${colour})`;
    made.style.color = isDark(colour) ? "white" : "black";
    return made;
  };
  const line = (label, cells) => {
    const heading = firstRow === null ? [] : [element("th", { scope: "row" }, label)];
    return element("tr", {}, ...heading, ...cells);
  };
  const head = line("token", headings.map((text) => element("th", { scope: "col" }, text)));
  const body = rows.map((values, row) => line(firstRow + row, values.map((value, column) => cell(value, row, column))));
  return [element("div", { className: "scroll" }, element("table", {}, head, ...body)), legend(scale)];
}

// It gives the extreme of each of the `count` most extreme columns, largest first. Zeros are left out.
// One column often leads in every row, and would otherwise fill the list.
function largestOf(rows, count) {
  const extremes = rows[0].map((_, column) => ({ value: 0, row: 0, column }));
  rows.forEach((values, row) => {
    values.forEach((value, column) => {
      if (Math.abs(value) > Math.abs(extremes[column].value)) extremes[column] = { value, row, column };
    });
  });
  extremes.sort((first, second) => Math.abs(second.value) - Math.abs(first.value));
  return extremes.slice(0, count).filter(({ value }) => value !== 0);
}

function listOfLargest(rows, count, placeName) {
  const items = largestOf(rows, count).map(({ value, row, column }) =>
    element("li", {}, element("b", {}, signed(value)), ` ${placeName(row, column)}`),
  );
  return element("ol", { className: "largest", ariaLabel: "Largest values" }, ...items);
}

// `headings` name the columns, `axes` are the nouns for a row and a column, and `listed` counts the values to list.
export function heatMap(rows, { headings = null, firstRow = null, axes = ["token", "channel"], listed = 4 } = {}) {
  const width = rows[0].length;
  if (width <= MOST_COLUMNS_IN_A_TABLE) return heatTable(rows, { headings: headings ?? [...rows[0].keys()], firstRow });

  const [rowNoun, columnNoun] = axes;
  const isVector = firstRow === null;
  const placeName = (row, column) => (isVector ? "" : `${rowNoun} ${firstRow + row}, `) + `${columnNoun} ${column}`;
  const size = (isVector ? "" : `${counted(rows.length, rowNoun)} by `) + counted(width, columnNoun);
  const caption = isVector ? "The largest values:" : `The largest values, one for each ${columnNoun}:`;
  const scale = scaleOf(rows);
  return [
    heatCanvas(rows, scale, `Heat map of ${size}`, placeName),
    legend(scale),
    note(scale.largest ? `${size}. ${caption}` : `${size}.`),
    listOfLargest(rows, listed, placeName),
  ];
}
