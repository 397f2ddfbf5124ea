"""What the tests do to the engine on the stand-in card. `play` runs each function in a process of its own."""

import gc
import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import read_tensors
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_server.core.model import Model
from ffnserve_server.engine import LoadedLayer, SessionChain, open_device, row_errors
from tests.cuda.stand_in import count, set_counter

FP16, BF16 = FORMATS["fp16"].dtype, FORMATS["bf16"].dtype


def load(folder, device):
    """A layer, without the replay of stored answers, which fails wherever a kernel of onnxruntime's own is needed."""
    manifest = read_manifest(Path(folder))
    return LoadedLayer(device, Path(folder), manifest.layers[0], manifest.kind)


def load_linear(folder, **settings):
    """The block's program, and the one matrix that it multiplies by."""
    layer = load(folder, open_device("cuda", 1, **settings))
    _, first = min(tensors := read_tensors(Path(folder), layer.spec.stages["whole"].weights).items())
    _, second = max(tensors)
    return layer.programs["block"], (second.astype("float64") @ first).T


def rows(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def assert_right(program, matrix, tokens):
    x = rows(tokens, len(matrix), seed=tokens)
    assert row_errors(program.run(x), x @ matrix).max() < 1e-5


@contextmanager
def counting(*names):
    """Gives a dict, which on leaving holds how far each counter has moved."""
    moved, before = {}, {name: count(name) for name in names}
    yield moved
    moved.update({name: count(name) - before[name] for name in names})


def calls_of(layer, tokens):
    """Every program of a layer, with a batch for it and the last axes of its result."""
    for program in layer.programs.values():
        longest = read_manifest(layer._folder).max_length
        axes = (tokens, longest) if longest else (tokens,)
        yield program, np.ones((*axes, program.d_in), "float32"), {}, (*axes, program.d_out)
    for (_, edits), program in layer.halves.items():
        extras = {"places": np.arange(2), "values": np.ones(2, "float32")} if edits else {}
        yield program, np.ones((tokens, program.d_in), "float32"), extras, (tokens, program.d_out)
    for use, program in layer.neuron_programs.items():
        extras = {"places": np.arange(2), "values": np.ones(2, "float32")} if use.edits else {}
        extras |= {"chosen": np.full((tokens, 4), -1)} if use.reads else {}
        shape = (tokens, 4, 2) if use.reads else (tokens, program.d_out)
        yield program, np.ones((tokens, program.d_in), "float32"), extras, shape


def run_every_part(*folders):
    """Each must be placed on the card, and then take one wait and no new memory for each batch."""
    device = open_device("auto", 1)
    assert device.name == "cuda:0"
    for folder in folders:
        layer = load(folder, device)
        for program, x, extras, shape in calls_of(layer, 3):
            for step in program.steps:
                assert step.session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "0"
            for dtype in (np.dtype("float32"), BF16):
                program.run(x.astype(dtype), **extras)
                unwanted = ("allocations", "blocking copies")
                with counting("synchronisations", *unwanted) as moved:
                    y = program.run(x.astype(dtype), **extras)
                assert (y.shape, y.dtype) == (shape, "float32" if "chosen" in extras else dtype)
                assert moved == {"synchronisations": 1} | dict.fromkeys(unwanted, 0), (folder, moved)
        run_different_shapes_together(folder, layer)
    print("placed", len(folders))


def place_mixtures(*folders):
    """Opening a session places its nodes. They cannot run here, since a kernel must count each expert's rows."""
    device, opened = open_device("cuda", 1), []
    open_session = device.open
    device.open = lambda *given: opened[-1].append(open_session(*given)) or opened[-1][-1]
    for folder in folders:
        opened.append([])
        load(folder, device)
    assert {len(sessions) for sessions in opened} == {7}
    print("placed", len(folders))


def run_different_shapes_together(folder, layer):
    """Some kernels pass their settings to the card through pinned memory, which must last until its copy has run."""
    manifest, program = read_manifest(Path(folder)), layer.programs["block"]
    lengths = [
        (max(manifest.min_length, manifest.max_length - cut),) if manifest.max_length else () for cut in range(3)
    ]
    for _ in range(2):
        program.run_together([rows(size, *length, program.d_in) for size, length in enumerate(lengths, 2)])
    assert not count("sources changed before their copy"), folder


def refuse_a_stray_node(folder):
    with pytest.raises(LoadError, match="CUDA has no kernel for its Asinh"):
        load(folder, open_device("cuda", 1))


def run_one_token_steadily(linear, block):
    device = open_device("cuda", 1)
    for folder in (linear, block):
        program = load(folder, device).programs["block"]
        x = rows(1, program.d_in)
        program.run(x)
        costs = ("synchronisations", "allocations", "blocking copies", "pageable copies", "handles")
        with counting(*costs) as moved, pytest.MonkeyPatch.context() as patch:
            patch.setattr("onnxruntime.InferenceSession.io_binding", None)  # A new binding would now fail.
            for _ in range(100):
                program.run(x)
        assert moved.pop("synchronisations") == 100
        assert not any(moved.values()), moved


def load_many_layers(folder, one_stage):
    device, layers = open_device("cuda", 1), []

    def cost_of(folder):
        with counting("streams", "handles") as moved:
            layers.append(load(folder, device))
            for program, x, extras, _ in calls_of(layers[-1], 2):
                with ThreadPoolExecutor(1) as another_thread:
                    another_thread.submit(program.run, x, **extras).result()
        return moved

    for first in (folder, one_stage):
        cost_of(first)
    stages = layers[0].spec.stages.values()
    with_weights = sum(stage.weights is not None for stage in stages)
    assert with_weights < len(stages)
    wanted = {"streams": 0, "handles": with_weights * cost_of(one_stage)["handles"]}
    assert [cost_of(folder) for _ in range(3)] == [wanted] * 3


def load_large_weights(folder):
    device = open_device("cuda", 1)
    stored = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    with counting("device bytes") as moved:
        layers = [load(folder, device) for _ in range(3)]
    assert moved["device bytes"] == pytest.approx(3 * stored, rel=0.001)
    with counting("device bytes") as moved:
        layers.clear()
        gc.collect()
    assert -moved["device bytes"] == pytest.approx(3 * stored, rel=0.001)


def chain_stages(folder):
    program, matrix = load_linear(folder)
    sizes = [1, 7, 2000, 2, 300, 6000, 1] * 3
    for length in (2, 3, 5):
        chain = SessionChain(program.device, program.steps * length, "position_wise", 16, 16)
        with ThreadPoolExecutor(3) as pool:
            checks = [pool.submit(assert_right, chain, np.linalg.matrix_power(matrix, length), size) for size in sizes]
        for check in checks:
            check.result()
    assert count("most waiting") > 1


def send_halves(folder):
    program, matrix = load_linear(folder)
    for dtype, rounding in ((FP16, 2**-11), (BF16, 2**-8)):
        pieces = [rows(tokens, 16, seed=tokens).astype(dtype) for tokens in (1, 9000, 5000)]
        x = np.concatenate(pieces)
        with counting("uploaded bytes", "downloaded bytes") as moved:
            y = program.run(pieces)
        assert y.dtype == dtype
        assert row_errors(y, x.astype("float64") @ matrix).max() < rounding
        # Each row also brings back two sums of squares.
        assert moved == {"uploaded bytes": x.nbytes, "downloaded bytes": pytest.approx(y.nbytes + 8 * len(y), abs=256)}


def overflow(folder):
    program, matrix = load_linear(folder)
    chain = SessionChain(program.device, program.steps * 2, "position_wise", 16, 16)
    x = rows(5, 16)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    x[1] *= 1e19  # This is too long for a norm, though these products would bear it.
    x[2] = np.linalg.svd(matrix)[0][:, 0] * 3.9e18  # This one is too long only for the second stage.
    x[3] *= 1e17
    assert np.isnan(program.run(x)).all(axis=1).tolist() == [False, True, False, False, False]
    y = chain.run(x)
    assert np.isnan(y[1:3]).all()
    for row in (0, 3, 4):
        assert row_errors(y[row], x[row] @ matrix @ matrix) < 1e-5

    # The first is longer than fp16's largest number, with no value that is. The second has one such value.
    near = (np.sign(matrix[:, 0]) * np.array([[6.4e4], [7e4]]) / np.abs(matrix[:, 0]).sum()).astype(FP16)
    exact = near.astype("float64") @ matrix
    assert np.linalg.norm(exact[0]) > 65504 > np.abs(exact[0]).max()
    y = program.run(near)
    assert row_errors(y[0], exact[0]) < 1e-3
    assert np.isnan(y[1]).all()


def run_out_of_memory(folder, max_bytes):
    program, matrix = load_linear(folder, max_bytes=int(max_bytes) or None)
    chain = SessionChain(program.device, program.steps * 3, "position_wise", 16, 16)
    cubed = np.linalg.matrix_power(matrix, 3)
    assert_right(chain, cubed, 3000)
    # The sizes run out at different points: in a lane's buffers, in the scratch buffers and inside a session.
    for tokens in (60_000, 120_000, 250_000, 1_000_000):
        with ThreadPoolExecutor(3) as pool:
            before, huge, after = (pool.submit(assert_right, chain, cubed, size) for size in (900, tokens, 700))
        assert re.search("(?i)memory|allocate", str(huge.exception())), (tokens, huge.exception())
        assert program.device.alive()
        before.result(), after.result()
        assert_right(chain, cubed, 3000)


def share_one_buffer_among_lanes(folder):
    """No batch that runs alone can show this fault."""
    device = open_device("cuda", 1)
    Model(Path(folder), device)
    lanes = device._pipeline._idle_lanes.queue
    for lane in lanes:
        lane.addresses = lanes[0].addresses
    assert_right(*load_linear(folder), 5)
    with pytest.raises(LoadError, match="differs from PyTorch's stored answers"):
        Model(Path(folder), device)


def load_beside_batches(folder):
    program, matrix = load_linear(folder)
    with ThreadPoolExecutor(3) as pool:
        checks = [pool.submit(assert_right, program, matrix, 1 + number * 7) for number in range(150)]
        while not checks[-1].done():
            Model(Path(folder), program.device)
    for check in checks:
        check.result()


def break_the_card(folder):
    program, _ = load_linear(folder)
    set_counter("broken", 1)
    for _ in range(program.device.lanes + 1):  # No lane may be lost, or the last would wait for ever.
        with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
            program.run(rows(1, 16))
    assert not program.device.alive()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    globals()[sys.argv[1]](*sys.argv[2:])
