"""The real onnxruntime-gpu wheel on stand-in libraries. Each test is a script, as that wheel needs a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from torch import nn

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models import GMLP, Block, FeedForward
from ffnserve_models.feed_forward import ACTIVATIONS, GATED
from ffnserve_models.files import Files
from ffnserve_server.format.weight_formats import FORMATS
from tests.cuda import stand_in
from tests.support import ROOT, command, randomised, served

WHEEL = Path(sys.prefix, "gpu-wheel")
pytestmark = pytest.mark.skipif(not WHEEL.exists(), reason="scripts/test fetches the GPU wheel on Linux x86_64 only")

PRELUDE = """
import sys
from pathlib import Path
import numpy as np
from ffnserve_server.engine import LoadedLayer, open_device
from ffnserve_server.format.manifest import read_manifest

def load(folder, device):
    manifest = read_manifest(Path(folder))
    return LoadedLayer(device, Path(folder), manifest.layers[0], manifest.kind), manifest
"""
RUN_EVERY_PART = """
device = open_device("auto", 1)
assert device.name == "cuda:0"
for folder in sys.argv[1:]:
    layer, manifest = load(folder, device)
    for program in layer.programs.values():
        for step in program.steps:
            assert step.session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "0"
        axes = (3,) if manifest.kind == "position_wise" else (3, manifest.max_length)
        y = program.run(np.ones((*axes, program.d_in), "float32"))
        assert (y.shape, y.dtype) == ((*axes, program.d_out), "float32")
    for use, program in layer.neuron_programs.items():
        extras = {"places": np.arange(2), "values": np.ones(2, "float32"), "chosen": np.full((3, 4), -1)}
        y = program.run(np.ones((3, program.d_in), "float32"), **extras)
        assert y.shape[1] == (4 if use.reads else program.d_out)
print("placed", len(sys.argv) - 1)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvidia")
    stand_in.build(WHEEL, folder)
    return {"PYTHONPATH": str(WHEEL), "LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def run(environment):
    def run(script, *arguments):
        source = PRELUDE + textwrap.dedent(script)
        done = subprocess.run(
            [sys.executable, "-c", source, *arguments], env=os.environ | environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


def test_a_node_that_would_fall_back_to_the_cpu_is_refused(run, tmp_path):
    folder = export(nn.Sequential(nn.Linear(8, 8), nn.Mish(), nn.Softsign(), nn.CELU()), tmp_path / "m", d_in=8)
    assert "CUDA has no kernel for its Celu" in run(RUN_EVERY_PART, folder)


def test_bytes_make_the_round_trip_in_reused_buffers(run, tmp_path):
    script = """
    device = open_device("cuda", 1)
    program = load(sys.argv[1], device)[0].programs["block"]
    addresses, kept = set(), program.run(np.full((4, 8), 7, "float32"))
    for tokens in [*range(1, 50), 9000, 3]:
        x = device.buffer((tokens, 8))
        x[:] = np.random.default_rng(tokens).standard_normal(x.shape)
        y = program.run(x)
        assert np.array_equal(x, y)
        addresses |= {x.ctypes.data, y.ctypes.data}
        del x, y
    assert (kept == 7).all()
    for tokens in (3, 9000):
        pieces = [np.full((tokens + number, 8), number, "float32") for number in range(3)]
        assert np.array_equal(program.run(pieces), np.concatenate(pieces))
    print("buffers", len(addresses))
    """
    assert "buffers 4" in run(script, export(nn.Identity(), tmp_path / "m", d_in=8))


def test_a_full_arena_fails_one_run_only(run, repository):
    script = """
    program = load(sys.argv[1], open_device("cuda", 1, max_bytes=8 << 20))[0].programs["block"]
    try:
        program.run(np.ones((500_000, 8), "float32"))
    except Exception:
        print("refused, then", program.run(np.ones((5, 8), "float32")).shape, program.device.alive())
    """
    assert "refused, then (5, 8) True" in run(script, repository / "block")


def test_wrong_numbers_on_the_device_keep_a_model_out_of_service(environment, repository):
    done = command("serve", repository / "block", "--port", 0, "--device", "cuda", env=environment)
    assert done.returncode == 1
    assert "differs from PyTorch's stored answers" in done.stderr


def test_a_device_that_is_not_there_is_named(environment, repository):
    done = command("serve", repository, "--port", 0, "--device", "cuda:3", env=environment)
    assert "CUDA device 3 does not work: this machine has 1" in done.stderr


@pytest.mark.parametrize("wheel", [{}, {"PYTHONPATH": str(WHEEL)}], ids=["cpu wheel", "gpu wheel"])
def test_without_a_card_cuda_exits_and_auto_says_why(repository, wheel):
    env = wheel | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = command("serve", repository, "--port", 0, "--device", "cuda", env=env)
    assert done.returncode == 1
    assert "CUDA" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    with served(repository, env=env) as server:
        assert server.get("/v1/models/block").json()["device"] == "cpu"
        assert "using the CPU, because" in "".join(server.log)


@pytest.mark.parametrize("precision", FORMATS)
def test_every_block_in_every_precision_is_placed_on_cuda(run, lowered, tmp_path, precision):
    blocks = [
        Block(FeedForward(8, 32, "geglu_tanh"), "layer", "sandwich", layer_scale=1).bfloat16(),  # It is stored so.
        randomised(GMLP(8, 16, 6, gate="additive", causal=True, toeplitz=True, attention_dim=4)),
        randomised(GMLP(8, 16, 6, fixed_length=True)),
    ]
    folders = [
        export(block, tmp_path / str(number), d_in=8, precision=precision) for number, block in enumerate(blocks)
    ]
    folders += lowered(precision).iterdir()
    assert f"placed {len(folders)}" in run(RUN_EVERY_PART, *folders)


@pytest.mark.slow
@pytest.mark.parametrize("precision", FORMATS)
def test_every_activation_in_every_precision_is_placed_on_cuda(run, tmp_path, precision):
    folders = [
        export(FeedForward(8, 32, name), tmp_path / name, precision=precision) for name in (*ACTIVATIONS, *GATED)
    ]
    assert f"placed {len(folders)}" in run(RUN_EVERY_PART, *folders)


def test_sparse_coders_are_placed_on_cuda(run, tmp_path):
    names = ("layer-norm", "rescaled", "layers.1.mlp")
    for name in names:
        export_checkpoint(Files(str(ROOT / "tests/export/sparse_coders"), name), tmp_path / name)
    assert "placed 3" in run(RUN_EVERY_PART, *tmp_path.iterdir())
