// One run at a time. A new run cancels the one before it, whose late results and errors are then never shown.
import { KeyError, PassingError, ask, layerAddress, transformAddress } from "./api.js";
import { drawControls } from "./controls.js";
import { prepareInput } from "./input.js";
import { readModels } from "./models.js";
import { drawResult, markStaleResult } from "./results.js";
import { TOKENS_PER_PAGE, currentLayer, currentModel, currentPart, state } from "./state.js";

const TOP_NEURONS = 5;
const RETRY_MILLISECONDS = 1000;

// A model that mixes tokens is sent the whole sequence. Any other is sent only the tokens on show.
function planCall() {
  const model = currentModel();
  const layer = currentLayer();
  prepareInput(model, layer);
  const { sequence, firstToken, silenced } = state;
  const rows = state.input.sequences[sequence];
  const onShow = (all) => all.slice(firstToken, firstToken + TOKENS_PER_PAGE);
  const mixesTokens = model.kind === "sequence";
  return {
    model, layer, silenced, sequence, firstToken, mixesTokens,
    part: currentPart(),
    source: state.input,
    input: onShow(rows),
    sent: mixesTokens ? rows : onShow(rows),
    shownOf: mixesTokens ? onShow : (reply) => reply,
  };
}

// The fingerprint holds all the calls to one version of the model.
async function compute(call, signal) {
  const { model, layer, part, silenced, sent } = call;
  const base = layerAddress(model, layer);
  const post = (address) => ask(`${address}&fingerprint=${model.fingerprint}`, signal, sent);
  const [plain, edited, firing, neuron, spatial] = await Promise.all([
    post(transformAddress({ ...call, silenced: [] })),
    silenced.length ? post(transformAddress(call)) : null,
    layer.d_hidden ? post(`${base}/neurons?part=${part}&top_k=${Math.min(TOP_NEURONS, layer.d_hidden)}`) : null,
    state.neuron === null ? null : ask(`${base}/neurons/${state.neuron}`, signal),
    call.mixesTokens ? ask(`${base}/spatial`, signal).catch(unlessNotGmlp) : null,
  ]);
  const isPooled = !Array.isArray(plain.embeddings[0]);
  const before = isPooled ? [plain.embeddings] : call.shownOf(plain.embeddings);
  const output = edited ? call.shownOf(edited.embeddings) : before;
  const difference = edited && output.map((row, token) => row.map((value, channel) => value - before[token][channel]));
  return { ...call, output, isPooled, difference, firing, neuron, spatial };
}

// Only a gMLP has spatial weights, though a module of the user's own may mix tokens too.
function unlessNotGmlp(error) {
  if (error.cause !== "not_gmlp") throw error;
  return null;
}

function fail(error) {
  Object.assign(state, { result: null, error: error.message });
  if (error instanceof KeyError) Object.assign(state, { needsKey: true, key: "" });
  if (error instanceof PassingError) state.error += " The page keeps trying.";
}

export function draw() {
  drawControls();
  markStaleResult();
}

async function computeWhenPossible(signal) {
  for (;;) {
    try {
      await readModels(signal);
      const call = planCall();
      draw();
      return await compute(call, signal);
    } catch (error) {
      if (signal.aborted || !(error instanceof PassingError)) throw error;
      fail(error);
      draw();
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
}

// `change(signal)` alters the state first, and may throw a message for the user.
// The promise says whether this run's result reached the page.
export async function run(change = () => {}) {
  state.running?.abort();
  const running = new AbortController();
  Object.assign(state, { running, error: "", notice: "" });
  try {
    const changed = change(running.signal);
    draw();
    await changed;
    const result = await computeWhenPossible(running.signal);
    running.signal.throwIfAborted();
    Object.assign(state, { result, error: "" });
  } catch (error) {
    if (running.signal.aborted) return false;
    fail(error);
  }
  state.running = null;
  draw();
  if (state.result) drawResult();
  return Boolean(state.result);
}
