import os
import subprocess
import sys
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from ffnserve_export import export
from tests.cuda import stand_in
from tests.support import ROOT


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """The variables with which a process finds the GPU wheel and the stand-in card."""
    if not stand_in.WHEEL.exists():
        pytest.skip("scripts/test fetches the GPU wheel on Linux x86_64 only")
    return stand_in.build(tmp_path_factory.mktemp("nvidia"))


@pytest.fixture
def play(environment):
    """Runs a function of scenarios.py in a process of its own, which that wheel needs, and gives what it printed."""

    def play(scenario, *arguments, **variables):
        command = [sys.executable, "-W", "error", "-m", "tests.cuda.scenarios", scenario.__name__, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | environment | variables, cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return play


def products(*widths):
    module = nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in pairwise(widths)))
    with torch.no_grad():
        module[-1].weight *= 8 * 2 ** (len(module) - 2)  # A result can then overflow fp16, while its input does not.
    return module


def export_with_matrix(module, folder):
    """Beside the folder goes the one matrix that the block multiplies by."""
    np.save(folder, reduce(np.matmul, [each.weight.detach().double().numpy().T for each in module]))
    return export(module, folder, d_in=module[0].in_features)


@pytest.fixture(scope="session")
def linear(tmp_path_factory):
    """A repository of blocks that need only cuBLAS, and so give real numbers on the stand-in, and their modules.

    None has neurons, since the check of those at load needs other kernels: two are lifted, and have two hidden layers.
    """
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("linear")
    modules = {"opaque": products(16, 48, 16), "square": products(16, 48, 20, 16), "wide": products(40, 24, 9, 72)}
    for name, module in modules.items():
        with pytest.MonkeyPatch.context() as patch:
            if name == "opaque":
                patch.setattr("ffnserve_export.frontends.foreign.Lifter.lift", lambda *_: None)
            export_with_matrix(module, folder / name)
    return folder, modules


@pytest.fixture(scope="session")
def two_stages(tmp_path_factory):
    """Two linear blocks of one shape, which are cut at their hidden layer."""
    torch.manual_seed(0)
    return [export_with_matrix(products(16, 48, 16), tmp_path_factory.mktemp("stages") / "m") for _ in range(2)]
