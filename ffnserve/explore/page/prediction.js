// The text box, its tokens, and the likeliest next ones.

import { bar, byId, choice, element, fill, percent, span, token, tokenItems, whenChanged } from "./elements.js";
import { askAgainWhatFailed } from "./requests.js";
import { askForWord, chooseTarget, dataOf, isBusy, setText, state } from "./state.js";

byId("text-form").onsubmit = (event) => {
  event.preventDefault();
  setText(byId("text").value);
  askAgainWhatFailed();
};

byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("text-form").requestSubmit();
};

byId("word-form").onsubmit = (event) => {
  event.preventDefault();
  askForWord(null); // The same word, asked again, is a new question.
  askForWord(byId("word").value);
};

const drawText = whenChanged(
  () => [state.view.text],
  (text) => (byId("text").value = text),
);

const drawTokens = whenChanged(
  () => [dataOf("prediction"), dataOf("model")],
  (prediction, model) => {
    const tokens = prediction?.tokens ?? [];
    fill("tokens", ...tokenItems(tokens));
    const count = `${tokens.length} of at most ${model?.max_tokens} tokens. A dot is a space.`;
    // Most tokens begin with their space, so a text that ends with one has few likely continuations.
    const advice = tokens.at(-1) === " " ? " The space at the end may spoil the prediction." : "";
    const hasBytes = tokens.some((text) => /⟨[0-9A-F]{2}\u00a0/.test(text));
    const bytes = hasBytes ? " Bytes in ⟨ ⟩ are part of a character." : "";
    fill("token-count", prediction && model ? count + bytes + advice : "");
  },
);

const drawLikeliest = whenChanged(
  () => [dataOf("prediction"), state.view.target],
  (prediction, chosen) => {
    if (!prediction) return fill("likeliest");
    const entries = withTarget(prediction.likeliest, prediction.target);
    const probabilities = entries.map((entry) => entry.probability);
    const line = ({ id, token: text, probability }) => {
      const cells = [token(text), bar(probability, probabilities), span(percent(probability))];
      return choice("target", id, id === (chosen ?? entries[0].id), () => chooseTarget(id), ...cells);
    };
    fill("likeliest", ...entries.map(line));
  },
);

const drawWordNote = whenChanged(
  () => [isBusy("word") ? undefined : dataOf("word"), state.view.target],
  (word, target) => {
    const chosen = word?.spellings.find(({ id }) => id === target);
    if (!chosen) return fill("word-note");
    const { tokens } = chosen;
    const split = [`That is ${tokens.length} tokens. The first, `, token(tokens[0]), ", is explained. "];
    const offer = ({ id, tokens: [first] }) => {
      const onclick = () => chooseTarget(id, state.word);
      const properties = { type: "button", id: "other-spelling", onclick };
      return element("button", properties, "Explain ", token(first), " instead");
    };
    fill("word-note", ...(tokens.length > 1 ? split : []), ...word.spellings.filter(({ id }) => id !== target).map(offer));
  },
);

export function withTarget(entries, target) {
  return entries.some(({ id }) => id === target.id) ? entries : [...entries, target];
}

export function drawPrediction() {
  drawText();
  drawTokens();
  drawLikeliest();
  drawWordNote();
}
