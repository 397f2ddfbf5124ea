// The page's events. Each handler changes the state, and most then start a run, which draws the page.
import { byId } from "./modules/dom.js";
import { followArrow, moveTabStop, tabStop } from "./modules/firing.js";
import { askForSample, fitsTheBox, hasSeveralValues, useFile, useLongPaste, useTypedText } from "./modules/input.js";
import { chooseLayer, chooseModel } from "./modules/models.js";
import { drawCode } from "./modules/results.js";
import { draw, run } from "./modules/run.js";
import { TOKENS_PER_PAGE, state } from "./modules/state.js";
import { restore, save } from "./modules/storage.js";

const on = (id, type, handler) => byId(id).addEventListener(type, handler);
const runWith = (choices) => run(() => Object.assign(state, choices));

function onSubmit(id, handler) {
  on(id, "submit", (event) => {
    event.preventDefault();
    handler();
  });
}

function listenToChoices() {
  onSubmit("key-form", () => {
    const key = byId("key").value.trim();
    byId("key").value = "";
    runWith({ key });
  });
  onSubmit("form", () => run());
  on("model", "change", ({ target }) => run(() => chooseModel(target.value)));
  on("layer", "change", ({ target }) => run(() => chooseLayer(target.value)));
  on("part", "change", ({ target }) => runWith({ part: target.value }));
}

function openFile(file) {
  if (file) run((signal) => useFile(file, signal));
}

function listenToInput() {
  on("vectors", "input", ({ target }) => {
    useTypedText(target.value);
    draw();
  });
  // Pasted vectors replace a sample. The box is too small to show that they had been joined to it.
  on("vectors", "paste", ({ target, clipboardData }) => {
    if (state.input.origin === "sample" && hasSeveralValues(clipboardData.getData("text"))) target.select();
  });
  // A long paste is taken before it reaches the box, which would freeze the page.
  on("vectors", "beforeinput", (event) => {
    if (!event.data || fitsTheBox(event.data)) return;
    event.preventDefault();
    const { value, selectionStart, selectionEnd } = event.target;
    run(() => useLongPaste(event.data, value.slice(0, selectionStart), value.slice(selectionEnd)));
  });
  on("sample", "click", () => run(askForSample));
  on("open", "click", () => byId("file").click());
  on("file", "change", ({ target }) => {
    openFile(target.files[0]);
    target.value = ""; // Choosing the same file again is then a change too.
  });
  for (const type of ["dragover", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") openFile(event.dataTransfer.files[0]);
    });
  }
}

// It gives the field's number, after bringing it within the field's range.
function numberIn(field) {
  field.value = Math.max(0, Math.min(Number(field.max), Math.floor(Number(field.value))));
  return Number(field.value);
}

function listenToPager() {
  const turn = (button, step) => {
    if (button.ariaDisabled !== "true") runWith({ firstToken: Math.max(0, state.firstToken + step) });
  };
  on("sequence", "change", ({ target }) => runWith({ sequence: numberIn(target), firstToken: 0 }));
  on("first-token", "change", ({ target }) => runWith({ firstToken: numberIn(target) }));
  on("earlier", "click", ({ target }) => turn(target, -TOKENS_PER_PAGE));
  on("later", "click", ({ target }) => turn(target, TOKENS_PER_PAGE));
}

// The panel may be far below the table, so it is brought into view. Silence is then the next stop for the Tab key.
async function openNeuron(neuron) {
  if (!(await runWith({ neuron }))) return;
  byId("neuron-title").focus({ preventScroll: true });
  byId("neuron").scrollIntoView({ block: "nearest" });
}

function toggleSilence() {
  const { index } = state.result.neuron;
  const others = state.silenced.filter((silenced) => silenced !== index);
  runWith({ silenced: state.silenced.includes(index) ? others : [...others, index] });
}

function listenToNeurons() {
  on("middle", "keydown", followArrow);
  on("middle", "focusin", ({ target }) => {
    if (target.dataset.index) moveTabStop(target);
  });
  on("middle", "click", ({ target }) => {
    if (target.dataset.index) openNeuron(Number(target.dataset.index));
  });
  onSubmit("neuron-form", () => openNeuron(numberIn(byId("neuron-number"))));
  on("neuron", "keydown", ({ key }) => {
    if (key === "Escape") tabStop().focus();
  });
  on("silence", "click", toggleSilence);
  on("restore", "click", () => {
    byId("silence").focus();
    runWith({ silenced: [] });
  });
}

function listenToCode() {
  on("language", "change", ({ target }) => {
    state.language = target.value;
    drawCode();
  });
  on("copy", "click", () => {
    byId("call").select();
    // The clipboard API is missing over plain HTTP, except on localhost.
    byId("copied").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  });
}

byId("no-scripts").remove();
listenToChoices();
listenToInput();
listenToPager();
listenToNeurons();
listenToCode();
// A phone may discard a hidden tab with no further event, so the state is saved whenever the page is hidden.
document.addEventListener("visibilitychange", () => document.hidden && save());
run(restore);
