// A heat map that is too wide for a table. A browser shrinks a picture by dropping pixels, which loses extremes.
// So the canvas never has more cells than there is room for, and each cell shows the extremes of those it stands for.
import { colourOf } from "./colours.js";
import { element, short } from "./dom.js";

const LEAST_CELL_PIXELS = 2;
const ROW_PIXELS = 28;
const MOST_HEIGHT_PIXELS = 256;
const OPAQUE = 255;

// It gives the indices, from first to one past the last, that a cell stands for when `count` values share `cells`.
const spanOf = (cell, cells, count) => [Math.floor((cell * count) / cells), Math.floor(((cell + 1) * count) / cells)];

// It gives the value of largest size in a block, with its place, and the most extreme value of the other sign.
function extremesOf(rows, [firstRow, endRow], [firstColumn, endColumn]) {
  let strongest = { value: 0, row: firstRow, column: firstColumn };
  let lowest = 0;
  let highest = 0;
  for (let row = firstRow; row < endRow; row++) {
    for (let column = firstColumn; column < endColumn; column++) {
      const value = rows[row][column];
      if (Math.abs(value) > Math.abs(strongest.value)) strongest = { value, row, column };
      lowest = Math.min(lowest, value);
      highest = Math.max(highest, value);
    }
  }
  return { ...strongest, opposite: strongest.value < 0 ? highest : lowest };
}

// A cell is two pixels of the canvas, one above the other.
function cellAt(canvas, rows, across, down) {
  return extremesOf(rows, spanOf(down, canvas.height / 2, rows.length), spanOf(across, canvas.width, rows[0].length));
}

// Where a cell holds outliers of both signs, its lower half shows the smaller one.
function paint(canvas, rows, scale) {
  const cellsIn = (pixels, count) => Math.max(1, Math.min(count, Math.floor(pixels)));
  canvas.width = cellsIn(canvas.clientWidth / LEAST_CELL_PIXELS, rows[0].length);
  canvas.height = 2 * cellsIn(canvas.clientHeight / LEAST_CELL_PIXELS, rows.length);
  const image = new ImageData(canvas.width, canvas.height);
  const setPixel = (x, y, value) => image.data.set([...colourOf(value, scale), OPAQUE], 4 * (y * canvas.width + x));
  for (let down = 0; down < canvas.height / 2; down++) {
    for (let across = 0; across < canvas.width; across++) {
      const { value, opposite } = cellAt(canvas, rows, across, down);
      setPixel(across, 2 * down, value);
      setPixel(across, 2 * down + 1, Math.abs(opposite) >= scale.limit ? opposite : value);
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// `placeName(row, column)` gives the words for a value's place, which the pointer's tip shows.
export function heatCanvas(rows, scale, label, placeName) {
  const canvas = element("canvas", { role: "img", ariaLabel: label });
  canvas.style.height = `${Math.min(MOST_HEIGHT_PIXELS, ROW_PIXELS * rows.length)}px`;
  const observer = new ResizeObserver(() => {
    if (!canvas.isConnected) observer.disconnect();
    else if (canvas.clientWidth) paint(canvas, rows, scale);
  });
  observer.observe(canvas);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const cellOf = (share, cells) => Math.max(0, Math.min(cells - 1, Math.floor(share * cells)));
    const across = cellOf(offsetX / canvas.clientWidth, canvas.width);
    const down = cellOf(offsetY / canvas.clientHeight, canvas.height / 2);
    const { value, row, column } = cellAt(canvas, rows, across, down);
    canvas.title = `${placeName(row, column)}: ${short(value)}`;
  };
  return canvas;
}
