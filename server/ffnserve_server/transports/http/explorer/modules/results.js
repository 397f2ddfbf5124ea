// This draws `state.result`. A result holds the call that made it, so nothing here is named after a later choice.
import { asCurl, asPython } from "./code.js";
import { byId, element, fill, note, say, short } from "./dom.js";
import { drawFiring } from "./firing.js";
import { heatMap } from "./heat.js";
import { currentPart, state } from "./state.js";

const CHANGES_LISTED = 8;
const WEIGHTS_LISTED = 3;

function isOfCurrentChoices({ model, layer, part, source, sequence, firstToken }) {
  const isSameLayer = model.name === state.modelName && layer.name === state.layerName && part === currentPart();
  return isSameLayer && source === state.input && sequence === state.sequence && firstToken === state.firstToken;
}

// While a run lasts, the result before it is dimmed. If it is of another layer or other tokens, it is not shown at all.
export function markStaleResult() {
  const { result, running, silenced } = state;
  const isStale = Boolean(result) && !isOfCurrentChoices(result);
  const awaitsRun = isStale && !running;
  const results = byId("results");
  results.hidden = !result || awaitsRun;
  results.ariaBusy = String(Boolean(running));
  results.classList.toggle("superseded", isStale);
  byId("code").classList.toggle("superseded", result?.silenced !== silenced);
  say("not-run", awaitsRun ? "The vectors have changed. Press Run to see their results." : "");
}

function drawMiddle(result) {
  const { firing, spatial, layer } = result;
  byId("middle-title").textContent = spatial ? "Spatial weights" : "Firing neurons";
  byId("neuron-form").hidden = !firing;
  if (firing) {
    byId("neuron-number").max = layer.d_hidden - 1;
    drawFiring(result);
  } else if (spatial) {
    fill("middle", ...heatMap(spatial.weights, { firstRow: 0, axes: ["output token", "input token"] }));
  } else {
    fill("middle", note("This layer has no single hidden layer to show."));
  }
}

function promotedTokens(tokens) {
  const chips = tokens.map(({ token, score }) => element("li", { title: short(score) }, JSON.stringify(token)));
  return [element("h3", {}, "Promotes"), element("ol", { className: "tokens" }, ...chips)];
}

function drawNeuron({ neuron, model, silenced }) {
  const weights = (title, vector) => [
    element("h3", {}, title),
    ...heatMap([vector], { headings: model.directions, listed: WEIGHTS_LISTED }),
  ];
  const parts = [];
  if (neuron.tokens) parts.push(...promotedTokens(neuron.tokens));
  if (neuron.gate_reads) {
    parts.push(...weights(`Its gate reads, with bias ${short(neuron.gate_bias ?? 0)}`, neuron.gate_reads));
  }
  parts.push(...weights(`Reads, with bias ${short(neuron.bias)}`, neuron.reads), ...weights("Writes", neuron.writes));
  if (!neuron.tokens && !model.directions) {
    parts.push(note("Export a language model with --vocab to see the tokens that it promotes."));
  }
  byId("neuron-title").textContent = `Neuron #${neuron.index}`;
  byId("silence").textContent = silenced.includes(neuron.index) ? "Restore it" : "Silence it";
  fill("neuron-body", ...parts);
}

export function drawCode() {
  const { result, language, key } = state;
  byId("language").value = language;
  byId("call").value = language === "curl" ? asCurl(result, Boolean(key)) : asPython(result);
  byId("copied").textContent = "";
}

export function drawResult() {
  const { result } = state;
  const layout = { headings: result.model.directions, firstRow: result.firstToken };
  say("input-label", result.source.label);
  fill("input", ...heatMap(result.input, layout));
  drawMiddle(result);
  if (result.isPooled) fill("output", note("One row for the whole sequence."), ...heatMap(result.output, {}));
  else fill("output", ...heatMap(result.output, layout));

  byId("neuron").hidden = !result.neuron;
  if (result.neuron) drawNeuron(result);

  byId("change").hidden = !result.difference;
  if (result.difference) {
    const names = result.silenced.map((index) => `#${index}`).join(", ");
    byId("change-title").textContent = `Difference with ${names} silenced`;
    fill("difference", ...heatMap(result.difference, { ...layout, listed: CHANGES_LISTED }));
  }
  drawCode();
}
