// The edits, what they do to the prediction and the continuation, and the ways to take them elsewhere.

import { bar, byId, element, fill, note, percent, span, token, whenChanged } from "./elements.js";
import { nameOf } from "./neuron.js";
import { withTarget } from "./prediction.js";
import { dataOf, isBusy, isForAnotherModel, scaleNeurons, state, undo } from "./state.js";

const LINES = 5;
const PROMPT_CHARACTERS = 60;

byId("undo").onclick = undo;
byId("clear").onclick = () => scaleNeurons(state.view.edits, 1);
byId("copy-link").onclick = () => copy(location.href, "The link", "Copy it from the address bar.");
byId("copy-python").onclick = () => {
  if (currentPython()) copy(currentPython(), "The Python", "Select it and copy it.");
  else fill("copied", `There is no Python to copy. ${whyNoPython()}`);
};
byId("summary").onclick = () => byId("outcome").scrollIntoView({ behavior: "smooth" });

const currentPython = () => (isBusy("outcome") ? undefined : dataOf("outcome")?.python);

function whyNoPython() {
  if (isBusy("outcome")) return "The model is still working. Try again when it has finished.";
  if (isForAnotherModel()) return "This view was made for another model.";
  return (state.replies.outcome?.error ?? state.replies.model?.error) || "";
}

const drawPython = whenChanged(
  () => [currentPython(), whyNoPython()],
  (python, why) => {
    fill("python", python ?? why);
    fill("copied");
  },
);

async function copy(text, what, otherwise) {
  try {
    await navigator.clipboard.writeText(text);
    fill("copied", `${what} is copied.`);
  } catch {
    fill("copied", `The browser does not let this page copy. ${otherwise}`);
  }
}

const drawEdits = whenChanged(
  () => [state.view, state.earlierEdits],
  ({ edits }, earlier) => {
    fill("copied");
    fill("edits", ...edits.map(editItem));
    byId("undo").ariaDisabled = String(!earlier.length);
    byId("clear").ariaDisabled = String(!edits.length);
  },
);

function editItem(edit) {
  const onclick = () => {
    scaleNeurons([edit], 1);
    byId("undo").focus(); // This button is gone.
  };
  const where = edit.position === undefined ? "" : ` at token ${edit.position}`;
  const ariaLabel = `Remove the edit of ${nameOf(edit)}${where}, which is multiplied by ${edit.scale}`;
  const text = `${edit.layer}:${edit.index} ${edit.scale === 0 ? "silenced" : `× ${edit.scale}`}${where} ✕`;
  return element("li", {}, element("button", { type: "button", ariaLabel, title: ariaLabel, onclick }, text));
}

const drawComparison = whenChanged(
  () => [dataOf("outcome")],
  (outcome) => {
    byId("summary").hidden = !outcome?.edited;
    if (!outcome) return fill("comparison");
    const { text, original, edited } = outcome;
    const axis = [original, edited ?? original].map((side) => side.likeliest[0].probability);
    const hint = note("Silence or scale a neuron, and the edited model appears here.");
    fill(
      "comparison",
      column("original", "Original", ...results(text, original, axis)),
      column("edited", "With your edits", ...(edited ? results(text, edited, axis) : [hint])),
    );
    if (!edited) return;
    const change = ` goes from ${percent(original.target.probability)} to ${percent(edited.target.probability)}`;
    fill("summary", token(original.target.token), change);
  },
);

function column(id, title, ...children) {
  return element("div", { id }, element("h3", {}, title), ...children);
}

function results(text, { likeliest, target, continuation }, axis) {
  const characters = [...text];
  const prompt = characters.length > PROMPT_CHARACTERS ? `…${characters.slice(-PROMPT_CHARACTERS).join("")}` : text;
  const line = ({ id, token: name, probability }) => {
    const className = id === target.id ? "line target" : "line";
    return element("div", { className }, token(name), bar(probability, axis), span(percent(probability)));
  };
  return [
    element("p", { className: "continuation" }, prompt, element("b", {}, continuation.replace(/\n+/g, " ↵ "))),
    ...withTarget(likeliest.slice(0, LINES), target).map(line),
  ];
}

export function drawOutcome() {
  drawEdits();
  drawComparison();
  drawPython();
}
