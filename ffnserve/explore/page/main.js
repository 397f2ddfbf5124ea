// Joins the state to the server, to the panels and to the address bar.

import { drawAttributions } from "./attributions.js";
import { drawExperts } from "./experts.js";
import { readLink, writeLink } from "./history.js";
import { drawNeuron } from "./neuron.js";
import { drawNeurons } from "./neurons.js";
import { drawOutcome } from "./outcome.js";
import { drawPrediction } from "./prediction.js";
import { drawPushes } from "./pushes.js";
import { askWhatChanged } from "./requests.js";
import { onChange, pinModel } from "./state.js";
import { drawStatus } from "./status.js";

const PANELS = [drawPrediction, drawPushes, drawAttributions, drawNeurons, drawNeuron, drawExperts, drawOutcome];

onChange(pinModel);
onChange(askWhatChanged);
for (const draw of [drawStatus, ...PANELS]) onChange(draw);
onChange(writeLink);
addEventListener("hashchange", readLink);
readLink();
