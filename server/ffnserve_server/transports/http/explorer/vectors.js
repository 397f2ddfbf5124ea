// Rows of numbers from text, from a .npy file, or from nowhere.

const MOST_NUMBERS = 1 << 20;

function checkSize(count) {
  if (count > MOST_NUMBERS) throw new Error(`That is ${count} numbers. This page takes ${MOST_NUMBERS}; use the client for more.`);
}

// JSON, what NumPy or PyTorch prints, or lines from a spreadsheet. With brackets, each innermost pair is a row.
export function fromText(text) {
  const lines = text.includes("[") ? [...text.matchAll(/\[([^[\]]*)\]/g)].map((match) => match[1]) : text.split("\n");
  const rows = lines.map((line) => line.trim().replace(/[,;]$/, "")).filter(Boolean).map((line, row) => {
    if (/\d,\d/.test(line) && /\d[\t;] *[-\d]/.test(line)) throw new Error(`Token ${row} has decimal commas; use points.`);
    return line.split(/\s*[,;]\s*|\s+/).map((word) => {
      const value = word ? Number(word.replace("−", "-")) : NaN;
      if (!Number.isFinite(value)) throw new Error(`Token ${row} has "${word}", which is not a finite number.`);
      return value;
    });
  });
  if (!rows.length) throw new Error("Paste some vectors, or take a sample.");
  checkSize(rows.length * rows[0].length);
  return rows;
}

export const toText = (rows) => rows.map((row) => row.join(", ")).join("\n");

const READERS = { f2: "Float16", f4: "Float32", f8: "Float64", i1: "Int8", i2: "Int16", i4: "Int32", i8: "BigInt64", u1: "Uint8" };

export function fromNpy(buffer) {
  const data = new DataView(buffer), text = new TextDecoder("latin1").decode(buffer.slice(0, 4096));
  const type = text.match(/'descr': '([<>|])(\w(\d))'/), shape = text.match(/'shape': \((.*?)\)/)?.[1].match(/\d+/g)?.map(Number);
  const read = data[`get${READERS[type?.[2]]}`];
  if (text.slice(1, 6) !== "NUMPY" || !read || !shape) throw new Error("That is not a .npy file of numbers.");
  const [tokens, width] = [1, ...shape].slice(-2);
  if (shape.slice(0, -2).some((axis) => axis > 1)) throw new Error(`The file has shape ${shape}; this page takes one sequence.`);
  checkSize(Math.max(tokens, 1) * Math.max(width, 1));
  const start = text.indexOf("\n", 12) + 1, byColumn = text.includes("'fortran_order': True");
  if (buffer.byteLength < start + tokens * width * type[3]) throw new Error("The .npy file is cut off.");
  const at = (row, column) => start + type[3] * (byColumn ? column * tokens + row : row * width + column);
  const value = (row, column) => Number(Number(read.call(data, at(row, column), type[1] !== ">")).toPrecision(9));
  return Array.from({ length: tokens }, (_, row) => Array.from({ length: width }, (_, column) => value(row, column)));
}

export function sample(model, layer) {
  if (model.directions?.[0] === "michael") return [[1, 1, 0, 0], [1, 0, 1, 0]];
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  const tokens = Math.max(model.min_length, Math.min(8, model.max_length ?? 8));
  return Array.from({ length: tokens }, () => Array.from({ length: layer.d_in }, () => Number(normal().toFixed(2))));
}
