// Vectors from text: JSON, what NumPy or PyTorch prints, or lines from a spreadsheet.
// Text that could mean two things is refused, because a wrong guess would show wrong numbers.
import { MOST_NUMBERS, checkCount, checked, placeOf } from "./vectors.js";

const MOST_CHARACTERS_PER_NUMBER = 32;
const MOST_AXES = 3;
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const SEPARATOR = /\s*[,;]\s*| *\t *|\s+/g;
const PAIRS_OF_DIGITS = /^-?\d+,\d+(, -?\d+,\d+)+$/;

// Each of these may surround the outer brackets. The patterns match the text before them and the text after them.
const WRAPPERS = [
  [/^(\w+\s*=)?$/, /^[,;]?$/],
  [/^\{\s*"embeddings"\s*:$/, /^\}$/],
  [/^(\w+\s*=\s*)?[\w.]+\($/, /^(,\s*\w+=.*)?\)$/s],
];

const excerpt = (text) => `"${text.length > 30 ? `${text.slice(0, 30)}…` : text}"`;

// A row whose numbers are separated in two ways, such as "1,5 2,5", most likely has decimal commas.
function checkSeparators(line, place) {
  const kinds = new Set(line.match(SEPARATOR)?.map((separator) => separator.trim()));
  if (kinds.size < 2 && !PAIRS_OF_DIGITS.test(line)) return;
  const advice = /\d,\d/.test(line) ? "If those are decimal commas, use points." : "Use one kind throughout.";
  throw new Error(`${place} separates its numbers in more than one way. ${advice}`);
}

function parseNumber(word, place) {
  const plain = word.replaceAll("−", "-");
  if (NUMBER.test(plain)) return Number(plain);
  if (!word) throw new Error(`${place} has an empty cell.`);
  if (word === "...") throw new Error(`${place} has "...", so the printout leaves numbers out. Open a .npy file.`);
  throw new Error(`${place} has ${excerpt(word)}, which is not a finite number.`);
}

function parseRow(text, place) {
  const line = text.trim().replace(/\s*[,;]$/, "");
  if (!line) return [];
  const words = line.split(SEPARATOR, MOST_NUMBERS + 1);
  checkCount(words.length);
  const row = words.map((word) => parseNumber(word, place));
  checkSeparators(line, place);
  return row;
}

function unwrap(text) {
  const start = text.indexOf("[");
  const end = text.lastIndexOf("]") + 1;
  if (text.split("[").length !== text.split("]").length || end <= start) {
    throw new Error("The brackets do not pair up, so the text may be cut off.");
  }
  const before = text.slice(0, start).trim();
  const after = text.slice(end).trim();
  if (!WRAPPERS.some(([opening, closing]) => opening.test(before) && closing.test(after))) {
    throw new Error(`The text has ${excerpt(`${before} ${after}`.trim())} outside its brackets.`);
  }
  return text.slice(start, end);
}

// It gives nested lists, in which each innermost pair of brackets is still the text between them.
function nest(text) {
  const open = [[]];
  for (const [piece, row] of text.matchAll(/\[([^[\]]*)\]|[[\]]|[^[\]]+/g)) {
    if (row !== undefined) {
      open.at(-1).push(row);
    } else if (piece === "[") {
      if (open.length === MOST_AXES) throw new Error(`The brackets are more than ${MOST_AXES} deep.`);
      open.push([]);
    } else if (piece === "]") {
      if (open.length === 1) throw new Error("The brackets do not pair up: one closes before it opens.");
      const closed = open.pop();
      open.at(-1).push(closed);
    } else if (!/^\s*,?\s*$/.test(piece)) {
      throw new Error(`The text has ${excerpt(piece.replace(/^[\s,]+/, "").trim())} between its rows.`);
    }
  }
  return open[0];
}

// It gives the text of each row, as [sequence][token].
function splitRows(text) {
  if (!/[[\]]/.test(text)) return [text.split(/\r\n?|\n/).filter((line) => line.trim())];
  const isSequence = (item) => Array.isArray(item) && item.every((row) => typeof row === "string");
  const outermost = nest(unwrap(text));
  if (isSequence(outermost)) return [outermost];
  if (outermost.every(isSequence)) return outermost;
  if (outermost.length === 1 && outermost[0].every(isSequence)) return outermost[0];
  throw new Error("The brackets are nested unevenly. Give one vector, one sequence or one list of sequences.");
}

// It gives [sequence][token][channel].
export function fromText(text) {
  checkCount(text.length / MOST_CHARACTERS_PER_NUMBER);
  const lines = splitRows(text);
  let count = 0;
  const sequences = lines.map((rows, sequence) =>
    rows.map((line, token) => {
      const row = parseRow(line, placeOf(token, sequence, lines.length));
      count += row.length;
      checkCount(count);
      return row;
    }),
  );
  return checked(sequences);
}

export function toText(sequences) {
  const lines = sequences.map((rows) => rows.map((row) => row.join(", ")));
  if (lines.length === 1) return lines[0].join("\n");
  return `[${lines.map((rows) => `[[${rows.join("],\n  [")}]]`).join(",\n ")}]`;
}
