import os
import subprocess
import sys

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


@pytest.fixture(scope="session")
def linear(tmp_path_factory):
    """A repository of blocks that need only cuBLAS, and so give real numbers on the stand-in, and their modules."""
    torch.manual_seed(0)
    folder, modules = tmp_path_factory.mktemp("linear"), {}
    for name, (d_in, d_ff, d_out) in {"square": (16, 48, 16), "wide": (40, 24, 72)}.items():
        modules[name] = nn.Sequential(nn.Linear(d_in, d_ff, bias=False), nn.Linear(d_ff, d_out, bias=False))
        with torch.no_grad():
            modules[name][1].weight *= 8  # A result can then overflow fp16 although its input does not.
        export(modules[name], folder / name, d_in=d_in)
    return folder, modules
