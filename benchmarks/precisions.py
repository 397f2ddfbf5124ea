"""SmolLM2 with all its FFNs on a server, in each precision: size, error and perplexity beside the exact model's."""

import argparse
import copy
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from harness import ffnserve, row_errors, table
from transformers import AutoModelForCausalLM, AutoTokenizer

from ffnserve import Client, load_offloaded
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.weight_formats import FORMATS, TOLERANCES
from ffnserve_models.readers.sources.files import Files

SOURCE, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


def plainly_rounded(model, symmetric):
    """A copy whose FFN weights are each rounded to the nearest of a group's evenly spaced 4-bit levels."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if ".mlp." in name:
            groups = weight.view(len(weight), -1, FORMATS["int4"].group)
            low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
            scales = torch.maximum(high, -low) / 7 if symmetric else (high - low) / 15
            zeros = 8 if symmetric else (-low / scales).round()
            groups.copy_((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales)
    return model


def judged(model):
    """The median error of an MLP's row, the perplexity, and the divergence from the exact model's predictions."""
    errors = [
        row_errors(layer.mlp(x).numpy(), y.numpy()) for layer, (x, y) in zip(model.model.layers, seen, strict=True)
    ]
    losses, divergences = [], []
    for window, final in zip(windows, finals, strict=True):
        ours, theirs = model(window[None]).logits[0].log_softmax(-1), exact.lm_head(final).log_softmax(-1)
        losses.append(-ours[:-1].gather(-1, window[1:, None]).mean())
        divergences.append((theirs.exp() * (theirs - ours)).sum(-1).mean())
    return [f"{np.median(errors):.1e}", f"{np.exp(np.mean(losses)):.2f}", f"{abs(np.mean(divergences)):.4f}"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("precisions", nargs="*", default=list(FORMATS))
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the language reference that comes with Python)")
parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each, spread evenly over the text")
options = parser.parse_args()
torch.set_grad_enabled(False)
text = options.text.read_text() if options.text else " ".join(" ".join(topics.values()).split())
tokens = torch.tensor(AutoTokenizer.from_pretrained(SOURCE)(text, verbose=False).input_ids)
windows = [tokens[start : start + WINDOW] for start in np.linspace(0, len(tokens) - WINDOW, options.windows, dtype=int)]
exact, seen = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32), []
hooks = [layer.mlp.register_forward_hook(lambda _, x, y: seen.append((x[0], y))) for layer in exact.model.layers]
exact(windows[0][None, :64])
for hook in hooks:
    hook.remove()
finals = [exact.model(window[None]).last_hidden_state[0] for window in windows]

lines = [["transformers, fp32", "", "", *judged(exact)]]
for precision in options.precisions:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        export_checkpoint(Files(SOURCE), Path(folder, "m"), precision=precision)
        size = sum(path.stat().st_size for path in Path(folder, "m").iterdir())
        with ffnserve(folder, "--device", "cpu") as server:
            figures = judged(load_offloaded(SOURCE, Client(server.url), "m", dtype=torch.float32))
    lines.append([f"`{precision}`", f"{TOLERANCES[precision]:.0e}", f"{size / 1e6:.0f} MB", *figures])
for symmetric, name in ((False, "with a zero for each group"), (True, "symmetric")):
    lines.append([f"4 bits by plain rounding, {name}", "", "", *judged(plainly_rounded(exact, symmetric))])
print(table(["Precision", "Tolerance", "Size", "Error of a row", "Perplexity", "Divergence"], lines))
