"""What test_arm.py runs on both machines. It needs no PyTorch.

python arm_answers.py REPOSITORY ANSWERS.npz
"""

import sys
from pathlib import Path

import numpy as np

from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device
from ffnserve_server.engine.kernels import program
from ffnserve_server.engine.kernels.codegen.target import Target


def answers(model):
    """Every variant of every layer, on one row and on more than fill a tile."""
    random, longest = np.random.default_rng(0), model.manifest.max_length
    for name, layer in model.layers.items():
        for variant, compiled in layer.programs.items():
            for count in (1, 3 if longest else 53):
                extras, axes = {}, (count, longest) if longest else (count,)
                if longest:
                    extras["mask"] = np.arange(longest) < np.array([[longest], [1], [longest // 2]])[:count]
                if variant.edits:
                    extras |= {"places": np.array([1, 5]), "changes": np.array([[0, 3], [2, 1]], "f4")}
                if variant.gives == "neurons":
                    extras["chosen"] = np.tile([-1, -1, 5], (count, 1))
                y = compiled.run(random.standard_normal((*axes, compiled.d_in), "f4"), **extras)
                if variant.gives != "output":  # Indices must be equal, and must not hide their values' errors.
                    yield f"{name} {variant} {count} indices", y.reshape(count, -1)[:, ::2].astype(int)
                    y = y.reshape(count, -1)[:, 1::2]
                yield f"{name} {variant} {count}", y[extras["mask"]] if longest else y.copy()


if __name__ == "__main__":
    program._PRODUCTS_PER_THREAD = 1  # Even the smallest batch is shared among all the threads.
    device, found = open_device("cpu", threads=3), {}
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        model = Model(folder, device)
        assert model.engine == "kernels", folder.name
        found |= {f"{folder.name} {key}": y for key, y in answers(model)}
    np.savez(sys.argv[2], **found)
    print(Target.host().triple, Target.host().cpu, Target.host().sums_bytes)
