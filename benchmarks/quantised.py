"""One layer of each kind of quantised checkpoint on the CPU kernels, beside the same layer in bf16."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
from engine import SHAPES, WEIGHTS_IN_ALL, race
from harness import rows, table

from ffnserve_export import export
from ffnserve_ir.matrix import StoredMatrix
from ffnserve_models import FeedForward
from ffnserve_models.blocks.matrices import as_array
from ffnserve_models.readers.filling import filled
from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device
from ffnserve_server.engine.kernels.codegen.target import Target

# Each kind has the group and the type of scale with which it is usually published.
KINDS = {
    "fp8": (128, torch.float32),
    "int8": (1 << 20, torch.bfloat16),
    "mxfp4": (32, torch.uint8),
    "int4": (128, torch.bfloat16),
}
TOKENS = (1, 4, 16, 64, 256)


def matrix(kind, outputs, inputs):
    group, scale_type = KINDS[kind]
    scales = torch.full((outputs, -(-inputs // group)), 119 if scale_type == torch.uint8 else 1e-3).to(scale_type)
    codes = torch.randint(16 if "4" in kind else 256, (outputs, inputs), dtype=torch.uint8)
    return StoredMatrix.of_codes(kind, codes.where(codes % 128 != 127, 0).numpy(), as_array(scales), None, group)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the exports for the next run")
    options, device, runners, sizes = parser.parse_args(), open_device("cpu", 1), {}, {}
    d_model, d_ff = SHAPES["large"]
    with tempfile.TemporaryDirectory() as temporary:
        for kind in ("bf16", *KINDS):
            folder = (options.keep or Path(temporary)) / kind
            if not folder.exists():
                mlp = FeedForward(d_model, d_ff, "swiglu", bias=False).bfloat16().float()
                if kind in KINDS:
                    filled(mlp, {name: matrix(kind, *weight.shape) for name, weight in mlp.named_parameters()}, kind)
                export(mlp, folder)
            copies = 2 * -(-WEIGHTS_IN_ALL // (3 * d_model * d_ff))
            runners[kind] = [Model(folder, device).whole.run for _ in range(copies)]
            sizes[kind] = sum(path.stat().st_size for path in folder.glob("*.safetensors")) * 8 / (3 * d_model * d_ff)
    results = [race(runners, rows(tokens, d_model), 4) for tokens in TOKENS]
    lines = [
        [kind, f"{sizes[kind]:.2f}", *(f"{median(np.divide(each['bf16'], each[kind])):.2f}" for each in results)]
        for kind in KINDS
    ]
    print(f"{Target.host().cpu}: speed over bf16, which takes {median(results[0]['bf16']) * 1e3:.1f} ms for one token")
    print(
        table(["Stored as", "Bits for a weight", *(f"{tokens} token{'s' * (tokens > 1)}" for tokens in TOKENS)], lines)
    )
