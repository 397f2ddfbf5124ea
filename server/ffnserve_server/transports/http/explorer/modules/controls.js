// This draws all that is above the results: the choices, the input and the messages.
import { byId, counted, element, fill, note, say } from "./dom.js";
import { TOKENS_PER_PAGE, currentLayer, currentModel, currentPart, state } from "./state.js";

const PART_MEANINGS = {
  block: "The part “block” is the whole layer, with any norms and residual.",
  mlp: "The part “mlp” is the bare projections and activation, with no norm or residual.",
};

// The options are replaced only if they differ, since that would close a menu that is open.
function offer(id, names, chosen) {
  const menu = byId(id);
  const offered = Array.from(menu.options, ({ value }) => value);
  if (JSON.stringify(offered) !== JSON.stringify(names)) {
    fill(id, ...names.map((name) => element("option", { value: name }, name)));
  }
  menu.value = chosen;
}

function describeLayer({ source, precision, device }, { d_in, d_hidden, d_out, experts, top_k, d_ff }) {
  const widths = [d_in, d_hidden, d_out].filter(Boolean).join(" → ");
  const mixture = experts ? ` Each token takes ${top_k} of ${experts} experts, which have ${d_ff} neurons each.` : "";
  return `${source}. Widths ${widths}, ${precision} on ${device}.${mixture}`;
}

function describePart() {
  const part = currentPart();
  const lack = part === state.part ? "" : `This layer has no part “${state.part}”. `;
  return lack + (PART_MEANINGS[part] ?? "");
}

function describeFailure({ name, error }) {
  const isServed = state.models.some((model) => model.name === name);
  if (isServed) return `An update of model "${name}" failed to load, so its earlier version is served: ${error}`;
  return `Model "${name}" failed to load: ${error}`;
}

function drawChoices() {
  const model = currentModel();
  const layer = currentLayer();
  offer("model", state.models.map(({ name }) => name), state.modelName);
  offer("layer", model?.layers.map(({ name }) => name) ?? [], state.layerName);
  offer("part", layer?.parts ?? [], currentPart());
  say("about", layer ? `${describeLayer(model, layer)} ${describePart()}` : "");
  fill("failed", ...state.failed.map((failure) => note(describeFailure(failure))));
}

function describeInput({ label, text, sequences }) {
  if (!sequences) return "";
  const tokens = counted(sequences.reduce((sum, rows) => sum + rows.length, 0), "token");
  const batch = sequences.length > 1 ? ` in ${counted(sequences.length, "sequence")}` : "";
  const unlisted = text ? "" : " They are too many to show in the box.";
  return `${label}: ${tokens} of width ${sequences[0][0].length}${batch}.${unlisted}`;
}

function drawInput() {
  const box = byId("vectors");
  if (box.value !== state.input.text) box.value = state.input.text;
  say("origin", describeInput(state.input));
}

function drawPager() {
  const sequences = state.input.sequences ?? [[]];
  const tokens = sequences[state.sequence].length;
  const end = Math.min(tokens, state.firstToken + TOKENS_PER_PAGE);
  byId("sequence-choice").hidden = sequences.length === 1;
  byId("token-choice").hidden = tokens <= TOKENS_PER_PAGE;
  byId("pager").hidden = sequences.length === 1 && tokens <= TOKENS_PER_PAGE;
  showNumber("sequence", state.sequence, sequences.length - 1);
  showNumber("first-token", state.firstToken, tokens - 1);
  // A button that is truly disabled would lose the keyboard's focus.
  byId("earlier").ariaDisabled = String(state.firstToken === 0);
  byId("later").ariaDisabled = String(end === tokens);
  say("shown", `Showing tokens ${state.firstToken} to ${end - 1} of ${tokens.toLocaleString("en")}.`);
}

// A reply that arrives while the user types another number must not overwrite it.
function showNumber(id, value, max) {
  const field = byId(id);
  field.max = max;
  if (field !== document.activeElement) field.value = value;
}

function drawMessages() {
  say("error", state.error);
  say("notice", state.notice.trim());
  byId("busy").textContent = state.running && !state.error ? "Running…" : "";
  const keyForm = byId("key-form");
  const wasHidden = keyForm.hidden;
  keyForm.hidden = !state.needsKey;
  if (state.needsKey && wasHidden) byId("key").focus();
}

export function drawControls() {
  drawChoices();
  drawInput();
  drawPager();
  drawMessages();
}
