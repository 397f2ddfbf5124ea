"""Error, size and speed of each precision on SmolLM2's MLPs, on one CPU thread."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from harness import row_errors, rows, table
from transformers import AutoModel, AutoTokenizer

from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.files import Files
from ffnserve_server.core.model import Model
from ffnserve_server.engine import TOLERANCES, open_device

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Michael Jordan plays the sport of basketball, and Michael Phelps won 23 gold medals in the pool."


def microseconds(programs, tokens):
    x, times = rows(tokens, programs[0].d_in), []
    for program in programs * 10:
        start = time.perf_counter()
        program.run(x)
        times.append(time.perf_counter() - start)
    return f"{np.median(times) * 1e6:,.0f} µs"


model, seen, lines = AutoModel.from_pretrained(SOURCE, dtype=torch.float32), [], []
for layer in model.layers:
    layer.mlp.register_forward_hook(lambda _, inputs, y: seen.append((inputs[0][0].numpy(), y[0].numpy())))
with torch.no_grad():
    model(**AutoTokenizer.from_pretrained(SOURCE)(TEXT, return_tensors="pt"))
device = open_device("cpu", 1)
for precision in ("fp32", "fp16", "bf16", "int8"):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        manifest = export_checkpoint(Files(SOURCE), Path(folder), precision=precision)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        measured = ["", "", ""]
        if precision in device.precisions:
            programs = [layer.programs["mlp"] for layer in Model(Path(folder), device).layers.values()]
            errors = [row_errors(program.run(x), y) for program, (x, y) in zip(programs, seen, strict=True)]
            measured = [f"{np.median(errors):.1e}", microseconds(programs, 1), microseconds(programs, 64)]
    figures = [f"{TOLERANCES[precision]:.0e}", f"{size / 1e6:.0f} MB", f"{manifest.measured_error.median:.1e}"]
    lines.append([f"`{precision}`", *figures, *measured])
print(table(["Precision", "Tolerance", "Size", "Error at export", "Error on real text", "1 token", "64 tokens"], lines))
