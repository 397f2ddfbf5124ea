// Vectors from a .npy file. Its header is read first, so that a file that is too large is never loaded.
import { checkCount, checked } from "./vectors.js";

const MOST_HEADER_BYTES = 4096;
const FLOAT32_DIGITS = 9;
const GETTERS = {
  f2: "getFloat16", f4: "getFloat32", f8: "getFloat64",
  i1: "getInt8", i2: "getInt16", i4: "getInt32", i8: "getBigInt64",
  u1: "getUint8", u2: "getUint16", u4: "getUint32", u8: "getBigUint64",
};

async function readHeader(file) {
  const text = new TextDecoder("latin1").decode(await file.slice(0, MOST_HEADER_BYTES).arrayBuffer());
  const [, byteOrder, type] = text.match(/'descr': '([<>|])(\w\d)'/) ?? [];
  const axes = text.match(/'shape': \((.*?)\)/)?.[1].match(/\d+/g);
  const getter = DataView.prototype[GETTERS[type]];
  if (text.slice(1, 6) !== "NUMPY" || !getter || !axes) {
    throw new Error(`"${file.name}" is not a .npy file of real numbers.`);
  }
  return {
    getter,
    shape: axes.map(Number),
    itemBytes: Number(type[1]),
    isLittleEndian: byteOrder !== ">",
    isByColumn: text.includes("'fortran_order': True"),
    start: text.indexOf("\n", text.indexOf("'shape'")) + 1,
  };
}

const listOf = (length, item) => Array.from({ length }, (_, index) => item(index));

// It gives [sequence][token][channel].
export async function fromNpy(file) {
  const { getter, shape, itemBytes, isLittleEndian, isByColumn, start } = await readHeader(file);
  if (shape.includes(0) || shape.slice(0, -3).some((axis) => axis > 1)) {
    throw new Error(`The file has shape (${shape.join(", ")}). Give one vector, one sequence or one batch.`);
  }
  const [sequences, tokens, width] = [1, 1, ...shape].slice(-3);
  const count = sequences * tokens * width;
  checkCount(count);
  const end = start + count * itemBytes;
  if (!start || file.size < end) throw new Error("The .npy file is cut off.");

  const data = new DataView(await file.slice(start, end).arrayBuffer());
  const strides = isByColumn ? [1, sequences, sequences * tokens] : [tokens * width, width, 1];
  const valueAt = (sequence, token, channel) => {
    const index = sequence * strides[0] + token * strides[1] + channel * strides[2];
    const value = Number(getter.call(data, index * itemBytes, isLittleEndian));
    return Number.isInteger(value) ? value : Number(value.toPrecision(FLOAT32_DIGITS));
  };
  const rowAt = (sequence, token) => listOf(width, (channel) => valueAt(sequence, token, channel));
  return checked(listOf(sequences, (sequence) => listOf(tokens, (token) => rowAt(sequence, token))));
}
