// Keeps the address, and the browser's Back and Forward, in step with the view.

import { whenChanged } from "./elements.js";
import { fromFragment, toFragment } from "./link.js";
import { openView, state } from "./state.js";

let lastStep = null;

// Back undoes these. It skips the choices in lists, which change at every press of an arrow key.
const stepOf = ({ model, text, by, edits }) => model && JSON.stringify([model.fingerprint, text, by, edits]);

export const writeLink = whenChanged(
  () => [state.view],
  (view) => {
    const isNewStep = lastStep && stepOf(view) !== lastStep;
    lastStep = stepOf(view);
    history[isNewStep ? "pushState" : "replaceState"](null, "", toFragment(view));
  },
);

export function readLink() {
  const { view, problem } = fromFragment(location.hash);
  lastStep = null; // The browser has made this entry already.
  openView(view, problem);
}
