// The calls to the server. Every address is relative, so that the page works behind any prefix.
import { state } from "./state.js";

// The server refused the key, or wants one.
export class KeyError extends Error {}

// The same call may succeed in a moment, so the page repeats it.
export class PassingError extends Error {}

const TIMEOUT_SECONDS = 60;
const UNREACHABLE = "The server cannot be reached.";
const PROXY_FAILURES = [502, 503, 504];
const PASSING_REFUSALS = new Map([
  ["loading", "The server is still loading its models."],
  ["draining", "The server is stopping."],
  ["overloaded", "The server is full."],
  ["unavailable", "The part of the cluster that holds this layer is not answering."],
  ["wrong_fingerprint", "The model is being replaced."],
]);

// A header holds bytes, and the server compares them with its key's UTF-8.
export const asHeader = (text) =>
  Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function errorFor(status, refusal) {
  if (refusal?.code === "unauthorized") {
    return new KeyError(state.key ? "The server refused that API key. Try another." : "This server needs an API key.");
  }
  if (PASSING_REFUSALS.has(refusal?.code)) return new PassingError(PASSING_REFUSALS.get(refusal.code));
  if (refusal?.code) return new Error(`The server refused the call: ${refusal.error}`, { cause: refusal.code });
  if (PROXY_FAILURES.includes(status)) return new PassingError(`${UNREACHABLE} A proxy answered ${status}.`);
  return new Error(`Something other than ffnserve answered, with status ${status}. Check the address and any proxy.`);
}

// It sends a POST if there are `embeddings`, and otherwise a GET.
export async function ask(address, signal, embeddings = null) {
  const headers = { "Content-Type": "application/json" };
  if (state.key) headers.Authorization = `Bearer ${asHeader(state.key)}`;
  const body = embeddings && JSON.stringify({ embeddings });
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), TIMEOUT_SECONDS * 1000);
  const request = { method: body ? "POST" : "GET", headers, body, signal: AbortSignal.any([signal, timeout.signal]) };
  let reply, text;
  try {
    reply = await fetch(address, request);
    text = await reply.text();
  } catch {
    if (!timeout.signal.aborted) throw new PassingError(UNREACHABLE);
    // The call is not repeated unasked, since the server may still be working on it.
    throw new Error(`The server did not answer within ${TIMEOUT_SECONDS} seconds. Press Run to try again.`);
  } finally {
    clearTimeout(timer);
  }
  signal.throwIfAborted();
  const answer = parseJson(text);
  if (!reply.ok || !answer) throw errorFor(reply.status, answer);
  return answer;
}

export function layerAddress(model, layer) {
  return `v1/models/${encodeURIComponent(model.name)}/layers/${encodeURIComponent(layer.name)}`;
}

export function transformAddress({ model, layer, part, silenced }) {
  const edit = silenced.length ? `&edit=${silenced.map((index) => `${index}:0`).join(",")}` : "";
  return `${layerAddress(model, layer)}/transform?part=${part}${edit}`;
}
