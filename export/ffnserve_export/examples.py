"""The built-in examples. They need no download."""

import sys
from pathlib import Path

import torch
from tqdm import tqdm

from ffnserve_ir.folder.manifest import MANIFEST
from ffnserve_models import GMLP, Block, FeedForward

from .exporter import export_module


def facts() -> Block:
    """Over the directions michael, jordan, phelps and basketball: michael AND jordan adds basketball."""
    mlp = FeedForward(d_model=4, d_ff=1, activation="relu")
    weights = {
        "up_proj.weight": [[1.0, 1.0, 0.0, 0.0]],
        "up_proj.bias": [-1.0],
        "down_proj.weight": [[0.0], [0.0], [0.0], [1.0]],
        "down_proj.bias": [0.0, 0.0, 0.0, 0.0],
    }
    mlp.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return Block(mlp, norm=None)


def transformer_base() -> FeedForward:
    return FeedForward(d_model=512, d_ff=2048, activation="relu")


def gmlp() -> GMLP:
    stack = GMLP(d_model=16, d_ff=64, seq_len=16, depth=2, causal=True, toeplitz=True)
    for name, weight in stack.named_parameters():
        if name.endswith("unit.weight"):
            torch.nn.init.normal_(weight, std=0.25)  # Fresh ones barely mix tokens.
    return stack


_DIRECTIONS = {"facts": ["michael", "jordan", "phelps", "basketball"]}
EXAMPLES = {
    "gmlp": (gmlp, "built-in example: a causal gMLP with seeded random weights, not trained"),
    "facts": (facts, "built-in example: hand-wired, so that michael AND jordan adds basketball"),
    "transformer-base": (transformer_base, "built-in example: seeded random weights, not trained"),
}


def export_examples(repository: Path) -> None:
    for name, (build, source) in tqdm(EXAMPLES.items(), desc="exporting", unit="example"):
        if (repository / name / MANIFEST).exists():
            continue
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            export_module(build().eval(), repository / name, source, directions=_DIRECTIONS.get(name))


if __name__ == "__main__":
    export_examples(Path(sys.argv[1]))
