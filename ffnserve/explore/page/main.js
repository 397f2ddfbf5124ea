// Joins the state to the server, to the panels and to the address bar.

import { whenChanged } from "./elements.js";
import { drawExperts } from "./experts.js";
import { fromFragment, toFragment } from "./link.js";
import { drawNeuron } from "./neuron.js";
import { drawOutcome } from "./outcome.js";
import { drawPrediction } from "./prediction.js";
import { drawPushes } from "./pushes.js";
import { askWhatChanged } from "./requests.js";
import { onChange, openView, state } from "./state.js";
import { drawStatus } from "./status.js";

const writeLink = whenChanged(
  () => [state.view],
  (view) => history.replaceState(null, "", toFragment(view)),
);
const readLink = () => openView(fromFragment(location.hash));

onChange(askWhatChanged);
for (const draw of [drawStatus, drawPrediction, drawPushes, drawNeuron, drawExperts, drawOutcome]) onChange(draw);
onChange(writeLink);
addEventListener("hashchange", readLink);
readLink();
