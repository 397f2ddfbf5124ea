// Every address here is relative, so that the page works behind any prefix.
import { element, heatMap, heatTable, short } from "./heat.js";
import { fromNpy, fromText, sample, toText } from "./vectors.js";

const TOP_K = 5, TOKENS_WITH_BUTTONS = 64;
const $ = (id) => document.getElementById(id);
const note = (text) => element("p", { className: "note" }, text);
const show = (id, ...children) => $(id).replaceChildren(...children);
const offer = (id, names) => show(id, ...names.map((name) => element("option", { value: name }, name)));

let models = [], rows = [], selected = null, silenced = new Set(), runs = 0;
const model = () => models[$("model").selectedIndex];
const layer = () => model().layers[$("layer").selectedIndex];
const path = () => `v1/models/${encodeURIComponent(model().name)}/layers/${layer().name}`;
const edits = (separator) => [...silenced].map((index) => `${index}${separator}0`);
const query = (edited) => `?part=${$("part").value}` + (edited && silenced.size ? `&edit=${edits(":").join(",")}` : "");

async function ask(address, embeddings) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const body = embeddings && JSON.stringify({ embeddings });
  const reply = await fetch(address, { method: body ? "POST" : "GET", headers, body });
  if (reply.ok) return reply.json();
  if (reply.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
  }
  const refusal = await reply.json().catch(() => ({}));
  throw new Error(refusal.error ?? `The server answered ${reply.status}.`);
}

// Makes a handler whose failure is shown, and leaves no stale result beside it.
const shown = (action) => async (event) => {
  event?.preventDefault();
  $("error").hidden = true;
  try {
    await action(event);
  } catch (error) {
    Object.assign($("error"), { textContent: error.message, hidden: false });
    $("results").hidden = true;
  }
};

async function start() {
  ({ models } = await ask("v1/models"));
  $("key-form").hidden = true;
  if (!models.length) throw new Error("The server has no model loaded.");
  offer("model", models.map(({ name }) => name));
  $("model").selectedIndex = Math.max(0, models.findIndex(({ name }) => name === "facts"));
  await chooseModel();
}

function chooseModel() {
  offer("layer", model().layers.map(({ name }) => name));
  $("vectors").value = "";
  return chooseLayer();
}

function chooseLayer() {
  const { d_in, d_hidden, d_out, parts, experts, top_k, d_ff } = layer(), { source, precision, device } = model();
  offer("part", parts);
  $("about").textContent = `${source}. Widths ${[d_in, d_hidden, d_out].filter(Boolean).join(" → ")}, ${precision} on ${device}.`;
  if (experts) $("about").append(` Each token takes ${top_k} of ${experts} experts, which have ${d_ff} neurons each.`);
  [selected, silenced] = [null, new Set()];
  return $("vectors").value && rows[0]?.length === d_in ? run() : use(sample(model(), layer()));
}

function use(given) {
  $("vectors").value = toText(given);
  return run();
}

async function run() {
  const mine = ++runs, given = fromText($("vectors").value), { directions, kind } = model();
  const [plain, edited, firing, neuron, spatial] = await Promise.all([
    ask(`${path()}/transform${query(false)}`, given),
    silenced.size && ask(`${path()}/transform${query(true)}`, given),
    layer().d_hidden && ask(`${path()}/neurons${query(false)}&top_k=${TOP_K}`, given.slice(0, TOKENS_WITH_BUTTONS)),
    selected !== null && ask(`${path()}/neurons/${selected}`),
    kind === "sequence" && ask(`${path()}/spatial`).catch(() => null),
  ]);
  if (mine !== runs) return;
  rows = given;
  show("input", ...heatMap(rows, directions));
  show("output", ...heatMap((edited || plain).embeddings, directions));
  $("middle-title").textContent = spatial ? "Spatial weights" : "Firing neurons";
  if (firing) drawFiring(firing);
  else if (spatial) show("middle", ...heatMap(spatial.weights, null, ["output token", "input token"]));
  else show("middle", note("This layer has no single hidden layer to show."));
  [$("neuron").hidden, $("change").hidden, $("results").hidden] = [!neuron, !edited, false];
  if (neuron) drawNeuron(neuron, directions);
  if (edited) {
    const difference = edited.embeddings.map((row, token) => row.map((value, at) => value - plain.embeddings[token][at]));
    $("change-title").textContent = `Difference with ${[...silenced].map((index) => `#${index}`).join(", ")} silenced`;
    show("difference", ...heatMap(difference, directions));
  }
  writeCall();
}

function drawFiring({ indices, values }) {
  const focused = document.activeElement.id;
  const button = (token, rank) => {
    const index = indices[token][rank], value = short(values[token][rank]);
    return element("button", {
      id: `neuron-${token}-${rank}`,
      className: silenced.has(index) ? "silenced" : "",
      ariaLabel: `Neuron ${index} on token ${token}: ${value}`,
      ariaPressed: String(index === selected),
      onclick: shown(() => ((selected = index), run())),
    }, `#${index}\n${value}`);
  };
  const ranks = indices[0].map((_, rank) => (rank ? `${rank + 1}` : "strongest"));
  const cut = rows.length > indices.length ? `The first ${indices.length} tokens. ` : "";
  show("middle", ...heatTable(values, ranks, button), note(`${cut}Choose a neuron to see what it does, or to silence it.`));
  $(focused)?.focus();
}

function drawNeuron({ index, reads, bias, gate_reads, gate_bias, writes, tokens }, directions) {
  const strip = (title, vector) => (vector ? [element("h3", {}, title), ...heatMap([vector], directions)] : []);
  const chips = tokens?.map(({ token, score }) => element("li", { title: short(score) }, JSON.stringify(token)));
  $("neuron-title").textContent = `Neuron #${index}`;
  $("silence").textContent = silenced.has(index) ? "Restore it" : "Silence it";
  show(
    "neuron-body",
    ...strip(`Its gate reads, with bias ${short(gate_bias ?? 0)}`, gate_reads),
    ...strip(`Reads, with bias ${short(bias)}`, reads),
    ...strip("Writes", writes),
    ...(chips ? [element("h3", {}, "Promotes"), element("ol", { className: "tokens" }, ...chips)] : []),
    ...(chips || directions ? [] : [note("Export a language model with --vocab to see the tokens that it promotes.")]),
  );
}

// The key is left out, so that the code can be shared.
function writeCall() {
  const word = (text) => `'${text.replaceAll("'", "'\\''")}'`, json = JSON.stringify;
  const key = $("key").value ? ' -H "Authorization: Bearer $FFNSERVE_API_KEY"' : "";
  const edit = silenced.size ? `, edit={${edits(": ").join(", ")}}` : "";
  const curl = [
    `curl ${word(new URL(`${path()}/transform${query(true)}`, location).href)} \\`,
    `  -H 'Content-Type: application/json'${key} --data-binary @- <<'END'`,
    json({ embeddings: rows }),
    "END",
  ];
  const python = [
    "from ffnserve import Client",
    `client = Client(${json(new URL(".", location).href)})`,
    `x = ${json(rows)}`,
    `print(client.transform(${json(model().name)}, x, layer=${json(layer().name)}, part=${json($("part").value)}${edit}))`,
  ];
  $("call").value = ($("language").value === "curl" ? curl : python).join("\n");
  $("copied").textContent = "";
}

const open = async (file) => file && use(fromNpy(await file.arrayBuffer()));
$("key-form").onsubmit = shown(start);
$("model").onchange = shown(chooseModel);
$("layer").onchange = shown(chooseLayer);
$("form").onsubmit = $("part").onchange = shown(() => (models.length ? run() : start()));
$("sample").onclick = shown(() => (models.length ? use(sample(model(), layer())) : start()));
$("file").onchange = shown(({ target }) => open(target.files[0]).finally(() => (target.value = "")));
document.ondragover = (event) => event.preventDefault();
document.ondrop = shown(({ dataTransfer }) => open(dataTransfer.files[0]));
$("silence").onclick = shown(() => (silenced.delete(selected) || silenced.add(selected), run()));
$("restore").onclick = shown(() => (silenced.clear(), $("silence").focus(), run()));
$("language").onchange = writeCall;
$("copy").onclick = () => {
  $("call").select();
  // The clipboard API is missing over plain HTTP, except on localhost.
  $("copied").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
};
shown(start)();
