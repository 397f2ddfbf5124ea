"""One quantised layer on the CPU kernels, beside ggml on the same weights, and beside the layer in bf16 and fp8."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import gguf
import ml_dtypes
import numpy as np
import torch
from engine import SHAPES, WEIGHTS_IN_ALL, race
from harness import RESULTS, row_errors, rows, table
from peers import ggml

from ffnserve_export import export
from ffnserve_ir.matrix import StoredMatrix
from ffnserve_models import FeedForward
from ffnserve_models.readers.filling import filled
from ffnserve_models.readers.gguf.unpacking import UNPACKERS
from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device
from ffnserve_server.engine.kernels.codegen.target import Target

D_MODEL, D_FF = SHAPES["large"]
SIDES = {"gate_proj.weight": (D_FF, D_MODEL), "up_proj.weight": (D_FF, D_MODEL), "down_proj.weight": (D_MODEL, D_FF)}
COPIES = 2 * -(-WEIGHTS_IN_ALL // (3 * D_MODEL * D_FF))
TOKENS = (1, 4, 16, 64, 256)


def served(folder, state, precision="fp32"):
    if not folder.exists():
        export(
            filled(FeedForward(D_MODEL, D_FF, "swiglu", bias=False), state, folder.name), folder, precision=precision
        )
    return [Model(folder, DEVICE).whole.run for _ in range(COPIES)]


def error_of(runners, weights):
    """The worst of 64 rows, against float64."""
    x, (gate, up, down) = rows(64, D_MODEL), (torch.tensor(each).double() for each in weights)
    wide = torch.tensor(x).double()
    exact = (torch.nn.functional.silu(wide @ gate.T) * (wide @ up.T)) @ down.T
    return f"{row_errors(runners[0](x), exact.numpy()).max():.0e}"


def against_ggml(name, weights, folder):
    kind = gguf.GGMLQuantizationType[name]
    blocks = {key: LIBRARY.quantised(weight, kind.value) for key, weight in weights.items()}
    size, values = gguf.GGML_QUANT_SIZES[kind][1], [gguf.dequantize(each, kind) for each in blocks.values()]
    state = {key: UNPACKERS[name](each.reshape(len(each), -1, size)) for key, each in blocks.items()}
    ours = {precision: served(folder / f"{name}-{precision}", state, precision) for precision in ("fp32", "int8")}
    theirs = {
        memory: [LIBRARY.layer(kind.value, *blocks.values(), memory) for _ in range(COPIES)]
        for memory in (LIBRARY.plain, LIBRARY.repacking)
    }
    theirs = {memory: copies for memory, copies in theirs.items() if copies[0]}
    results = [race(ours | theirs, rows(tokens, D_MODEL), OPTIONS.seconds) for tokens in TOKENS]
    best = [min((each[memory] for memory in theirs), key=median) for each in results]
    yield [name, "ggml", *(f"{median(times) * 1e3:.1f}" for times in best), error_of(theirs[LIBRARY.plain], values)]
    for precision, copies in ours.items():
        cells = [
            f"{median(each[precision]) * 1e3:.1f} ({median(np.divide(times, each[precision])):.2f})"
            for each, times in zip(results, best, strict=True)
        ]
        yield ["", f"ours, `{precision}`", *cells, error_of(copies, values)]


def others(weights, folder):
    def fp8(weight):
        codes = (weight * 1024).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return StoredMatrix.of_codes("fp8", codes, np.full_like(weight[:, ::128], 1 / 1024), block=128)

    states = {
        "bf16": {key: torch.tensor(weight).bfloat16().float() for key, weight in weights.items()},
        "fp8": {key: fp8(weight) for key, weight in weights.items()},
    }
    ours = {name: served(folder / name, state) for name, state in states.items()}
    results = [race(ours, rows(tokens, D_MODEL), OPTIONS.seconds) for tokens in TOKENS]
    for name, state in states.items():
        values = [each.numpy() if name == "bf16" else each.values() for each in state.values()]
        yield [
            name,
            "ours, `fp32`",
            *(f"{median(each[name]) * 1e3:.1f}" for each in results),
            error_of(ours[name], values),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q4_0", "MXFP4", "Q8_0", "Q4_K", "Q6_K"])
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--ggml", type=Path, default=RESULTS / "ggml", help="where ggml is built")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exports for the next run")
    OPTIONS = parser.parse_args()
    LIBRARY, DEVICE, random = ggml.install(OPTIONS.ggml), open_device("cpu", 1), np.random.default_rng(0)
    floats = {key: random.standard_normal(shape, "float32") * shape[1] ** -0.5 for key, shape in SIDES.items()}
    with tempfile.TemporaryDirectory() as temporary:
        exports = OPTIONS.keep or Path(temporary)
        lines = [line for name in OPTIONS.types for line in against_ggml(name, floats, exports)]
        lines += others(floats, exports)
    print(f"{Target.host().cpu}: milliseconds on one thread, and speed over ggml")
    print(table(["Stored as", "Run by", "1 token", *TOKENS[1:], "Error"], lines))
