"""The small blocks that most tests serve. Tracing takes seconds, so their exports are kept in tests/folders.

Run `python -m tests.blocks` to write those again, after a change to what export writes. (The folders of released
formats, in tests/export, are never written again.)
"""

import shutil
from pathlib import Path

from safetensors.torch import load_model, save_model
from torch import nn

from ffnserve_export import export
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import GMLP, Block, FeedForward
from tests.support import randomised

FOLDERS = Path(__file__).parent / "folders"


def _new_blocks():
    return {
        "block": Block(FeedForward(8, 32, "swiglu"), "rms"),
        "narrow": FeedForward(8, 16, d_out=3),
        "amlp": GMLP(8, 16, 12, depth=2, attention_dim=4),
        "own": nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 40), nn.GELU(), nn.Linear(40, 8)),
    }


def stored_blocks():
    """The PyTorch modules from which the folders were exported."""
    blocks = _new_blocks()
    load_model(nn.ModuleDict(blocks).eval(), FOLDERS / "weights.safetensors")
    return blocks


if __name__ == "__main__":
    shutil.rmtree(FOLDERS)
    FOLDERS.mkdir()
    blocks = {name: randomised(block) for name, block in _new_blocks().items()}
    save_model(nn.ModuleDict(blocks), FOLDERS / "weights.safetensors")
    for precision in FORMATS:
        for name, block in blocks.items():
            if precision == "fp32" or name != "narrow":
                export(block, FOLDERS / precision / name, d_in=8, precision=precision)
