// The checks that all vectors pass, whether they come from text or from a file.
import { counted } from "./dom.js";

export const MOST_NUMBERS = 1 << 20;

export function checkCount(count) {
  if (count <= MOST_NUMBERS) return;
  throw new Error(
    `That is more than the ${counted(MOST_NUMBERS, "number")} that this page takes. ` +
      "Use the Python client or `ffnserve transform` for more.",
  );
}

// It gives the words for a token's place, such as "Token 3" or "Token 3 of sequence 1".
export function placeOf(token, sequence, sequenceCount) {
  return `Token ${token}` + (sequenceCount > 1 ? ` of sequence ${sequence}` : "");
}

// [sequence][token][channel] -> the same, if no sequence is empty and all tokens have one width and finite values.
export function checked(sequences) {
  const width = sequences[0]?.[0]?.length;
  if (!width) throw new Error("There are no vectors. Paste some, open a file or take a sample.");
  sequences.forEach((rows, sequence) => {
    if (!rows.length) throw new Error(`Sequence ${sequence} is empty.`);
    rows.forEach((row, token) => {
      const wrong = row.find((value) => !Number.isFinite(Math.fround(value)));
      if (row.length === width && wrong === undefined) return;
      const place = placeOf(token, sequence, sequences.length);
      if (row.length !== width) throw new Error(`${place} has width ${row.length}, but the first has width ${width}.`);
      throw new Error(`${place} has ${wrong}, which is not a finite number in float32.`);
    });
  });
  return sequences;
}
