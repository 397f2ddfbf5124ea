// The ways in which vectors become the page's input. A sample never takes the place of the user's own unasked.
import { fromNpy } from "./npy.js";
import { missingInput, setInput, state } from "./state.js";
import { fromText, toText } from "./text.js";

// A browser takes seconds to lay out a long text, so more than this is kept out of the box.
const BOX_CHARACTERS = 100_000;
const BOX_LINES = 1000;
const SAMPLE_TOKENS = 8;

export const fitsTheBox = (text) => text.length <= BOX_CHARACTERS && text.split("\n").length <= BOX_LINES;

// One keystroke never gives this, and a paste of vectors does.
export const hasSeveralValues = (text) => /[^\s,;][\s,;]+[^\s,;]/.test(text);

function textForTheBox(sequences) {
  // Each number takes a character or more, so this skips writing a text that cannot fit.
  const count = sequences.reduce((sum, rows) => sum + rows.length * rows[0].length, 0);
  const text = count <= BOX_CHARACTERS ? toText(sequences) : "";
  return fitsTheBox(text) ? text : "";
}

// The text is read when it is next run, since it may be half typed.
export function useTypedText(text) {
  const isOutsideTheBox = state.input.sequences && !state.input.text;
  if (isOutsideTheBox && !hasSeveralValues(text)) {
    state.notice = "Typing cannot edit vectors that are not in the box. Paste others, open a file or take a sample.";
    return;
  }
  state.notice = "";
  setInput({ origin: "text", label: "Your vectors", text, sequences: null });
}

// `before` and `after` are the box's text around the selection. The user's own is kept, and the label says so.
export function useLongPaste(pasted, before, after) {
  const isJoined = state.input.origin !== "sample" && (before + after).trim() !== "";
  const label = isJoined ? "Your pasted vectors, joined to those that were in the box" : "Your pasted vectors";
  try {
    setInput({ origin: "text", label, text: "", sequences: fromText(isJoined ? before + pasted + after : pasted) });
  } catch (error) {
    if (!isJoined) setInput(missingInput(error.message));
    throw error;
  }
}

// After a refusal, Run takes what the box shows, and never earlier vectors that could be mistaken for this file's.
export async function useFile(file, signal) {
  const sequences = await fromNpy(file).catch((error) => {
    if (!signal.aborted && !state.input.text) setInput(missingInput(error.message));
    throw error;
  });
  signal.throwIfAborted();
  setInput({ origin: "file", label: `Your file "${file.name}"`, text: textForTheBox(sequences), sequences });
}

// The sample is made by the next run, which knows the layer's width.
export function askForSample() {
  setInput({ origin: "sample", label: "", text: "", sequences: null });
}

function randomNormal() {
  const value = Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  return Number(value.toFixed(2));
}

function sampleFor(model, layer) {
  if (model.directions?.[0] === "michael") {
    return { label: "A sample, of Michael Jordan and Michael Phelps", rows: [[1, 1, 0, 0], [1, 0, 1, 0]] };
  }
  const tokens = Math.max(model.min_length, Math.min(SAMPLE_TOKENS, model.max_length ?? SAMPLE_TOKENS));
  const rows = Array.from({ length: tokens }, () => Array.from({ length: layer.d_in }, randomNormal));
  return { label: "A random sample, which stands for no text", rows };
}

function fits(rows, model, layer) {
  const fitsLength = rows.length >= model.min_length && rows.length <= (model.max_length ?? Infinity);
  return rows[0].length === layer.d_in && fitsLength;
}

// It leaves `state.input.sequences` ready for this layer, or throws the reason why they cannot be.
export function prepareInput(model, layer) {
  const { origin, text, sequences, problem } = state.input;
  if (origin === "sample" && !(sequences && fits(sequences[0], model, layer))) {
    const sample = sampleFor(model, layer);
    setInput({ origin, label: sample.label, text: textForTheBox([sample.rows]), sequences: [sample.rows] });
  } else if (!sequences) {
    if (origin === "missing") throw new Error(problem);
    state.input.sequences = fromText(text);
  }
  const width = state.input.sequences[0][0].length;
  if (width !== layer.d_in) {
    throw new Error(
      `Your vectors have width ${width}, but model "${model.name}" takes ${layer.d_in}. ` +
        "Give others, choose another model or take a sample.",
    );
  }
}
