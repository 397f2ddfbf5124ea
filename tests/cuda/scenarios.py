"""What the tests do to the engine on the stand-in card. `play` runs each function in a process of its own."""

import gc
import logging
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.rewrites import Variant
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_server.core.model import Model
from ffnserve_server.engine import LoadedLayer, open_device, row_errors, stack
from tests.cuda.stand_in import count, set_counter

FP16, BF16 = FORMATS["fp16"].dtype, FORMATS["bf16"].dtype
BLOCK = Variant("block")


def load(folder, device):
    """A layer, without the replay of stored answers, which fails wherever a kernel of onnxruntime's own is needed."""
    manifest = read_manifest(Path(folder))
    return LoadedLayer(device, Path(folder), manifest.layers[0], manifest.kind == "sequence")


def load_linear(folder, **settings):
    """The block's program, and the one matrix that it multiplies by."""
    layer = load(folder, open_device("cuda", 1, **settings))
    return layer.programs[BLOCK], np.load(Path(folder).with_suffix(".npy"))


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
    """Every program of a layer, with a batch for it and the shape of its result."""
    longest = read_manifest(layer._folder).max_length
    for variant, program in layer.programs.items():
        axes, extras = (tokens, longest) if program.is_sequence else (tokens,), {}
        if variant.edits:
            extras |= {"places": np.arange(2), "changes": np.ones((2, 2), "float32")}
        if variant.gives in ("neurons", "attributions"):
            extras["chosen"] = np.full((tokens, 4), -1)
        shape = (tokens, 4, 2) if "chosen" in extras else (*((tokens, 1) if program.is_pooled else axes), program.d_out)
        yield program, np.ones((*axes, program.d_in), "float32"), extras, shape


def choose_experts(layer, tokens, busy=2):
    """Tells the stand-in what a mixture's kernels would count."""
    mixture = layer.spec.mixture
    set_counter("experts", mixture.experts if mixture else 0)
    set_counter("pairs", mixture.top_k * tokens if mixture else 0)
    set_counter("busy experts", busy)


def run_steadily(program, x, extras, shape):
    """A batch takes no new memory, and one wait. A stage of experts takes another, for their counts."""
    for stage in program.stages:
        assert stage.session.session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "0"
    for dtype in (np.dtype("float32"), BF16):
        # Binding a tensor that a node wants on the host would copy it there and then, before it has been computed.
        with counting("blocking copies") as binding:
            program.run(x.astype(dtype), **extras)
        with counting("synchronisations", "allocations", "blocking copies", "copies of counts") as moved:
            y = program.run(x.astype(dtype), **extras)
        assert (y.shape, y.dtype) == (shape, "float32" if program.gives_indices else dtype)
        counts = moved.pop("copies of counts")
        assert moved == {"synchronisations": 1 + counts, "allocations": 0, "blocking copies": 0}, moved
        assert binding == {"blocking copies": 0}
    return counts


def run_every_part(*folders):
    """Each must be placed on the card, and then run steadily."""
    device = open_device("auto", 1)
    assert device.name == "cuda:0"
    for folder in folders:
        print(folder, file=sys.stderr)
        layer = load(folder, device)
        choose_experts(layer, 3)
        counts = [run_steadily(*call) for call in calls_of(layer, 3)]
        assert max(counts) == (2 if layer.spec.mixture else 0)
        run_different_shapes_together(folder, layer)
    print("placed", len(folders))


def run_gradients(*folders):
    """Each is compiled by its first batch, on another thread than the one that loaded its layer."""
    device = open_device("cuda", 1)
    for folder in folders:
        layer = load(folder, device)
        choose_experts(layer, 3)
        later = [layer.program(Variant("block", True, gives)) for gives in ("gradient", "attributions")]
        for program, x, extras, shape in calls_of(layer, 3):
            if program in later:
                with ThreadPoolExecutor(1) as lane:
                    assert lane.submit(program.run, x, **extras).result().shape == shape
                if not layer.spec.mixture:  # A mixture's waits for the counts at each of its products.
                    run_steadily(program._program, x, extras, shape)
                print("placed")


def run_graphs(path, length):
    """The file has each graph with its tensors."""
    device, graphs = open_device("cuda", 1), pickle.loads(Path(path).read_bytes())
    for graph, tensors in graphs:
        backend, axes = device.backend_for(graph, is_only_layer=True), (3, int(length))[: 1 + graph.mixes_tokens]
        (program,) = backend.compile([graph], Tensors(tensors), graph.mixes_tokens).programs
        assert not run_steadily(program, rows(*axes, graph.d_in), {}, (*axes, graph.d_out))
    print("placed", len(graphs))


def run_mixtures(*folders):
    """The sizes reach each of TopK's three kernels. Experts may be idle, and their number adds no session."""
    run_every_part(*folders)
    device, sessions = open_device("cuda", 1), set()
    set_counter("skip arithmetic", 1)
    for folder in folders:
        layer = load(folder, device)
        sessions.add(len({stage.session.session for program in layer.programs.values() for stage in program.stages}))
        for tokens, busy in ((1, 2), (1, layer.spec.mixture.experts), (300, 3), (2100, layer.spec.mixture.experts)):
            choose_experts(layer, tokens, busy)
            for program, x, extras, shape in calls_of(layer, tokens):
                assert program.run(x, **extras).shape == shape
    assert len(sessions) == 1
    assert not count("sources changed before their copy")
    choose_experts(layer, 5)
    with pytest.raises(RuntimeError, match="Split"):  # So the counts that were filled in are the ones that it uses.
        layer.programs[BLOCK].run(rows(4, layer.spec.d_in))


def run_different_shapes_together(folder, layer):
    """Some kernels pass their settings to the card through pinned memory, which must last until its copy has run."""
    manifest, program = read_manifest(Path(folder)), layer.programs[BLOCK]
    lengths = [
        (max(manifest.min_length, manifest.max_length - cut),) if manifest.max_length else () for cut in range(3)
    ]
    sizes = (3, 3, 3) if layer.spec.mixture else (2, 3, 4)  # The stand-in has one count of pairs.
    for _ in range(2):
        program.run_together([rows(size, *length, program.d_in) for size, length in zip(sizes, lengths, strict=True)])
    assert not count("sources changed before their copy"), folder


def refuse_a_stray_node(folder):
    with pytest.raises(LoadError, match="CUDA has no kernel for its Asinh"):
        load(folder, open_device("cuda", 1))


def run_one_token_steadily(linear, block):
    device = open_device("cuda", 1)
    for folder in (linear, block):
        program = load(folder, device).programs[BLOCK]
        x = rows(1, program.d_in)
        program.run(x)
        costs = ("synchronisations", "allocations", "blocking copies", "pageable copies", "handles")
        with counting(*costs) as moved, pytest.MonkeyPatch.context() as patch:
            patch.setattr("onnxruntime.InferenceSession.io_binding", None)  # A new binding would now fail.
            for _ in range(100):
                program.run(x)
        assert moved.pop("synchronisations") == 100
        assert not any(moved.values()), moved


def load_many_layers(*folders):
    """Each folder has layers of one shape, with different weights."""
    device, layers = open_device("cuda", 1), []
    for folder in map(Path, folders):
        manifest, costs = read_manifest(folder), []
        for spec in manifest.layers:
            with counting("streams", "handles") as moved:
                layers.append(LoadedLayer(device, folder, spec, manifest.kind == "sequence"))
                choose_experts(layers[-1], 2)
                for program, x, extras, _ in calls_of(layers[-1], 2):
                    with ThreadPoolExecutor(1) as another_thread:
                        another_thread.submit(program.run, x, **extras).result()
            costs.append(moved)
        assert costs[0]["handles"] > costs[0]["streams"] == 0
        assert costs[1:] == [{"streams": 0, "handles": 0}] * 2, (folder, costs)


def share_sessions(*folders):
    """Layers of one shape take turns in the same sessions while their batches are in flight. One then leaves."""
    loaded, _keeps_every_session = [], load(folders[0], open_device("cuda", 1))
    for folder in folders:
        loaded.append(load_linear(folder))
        assert_right(*loaded[-1], 2)
    assert len({tuple(stage.session.session for stage in program.stages) for program, _ in loaded}) == 1
    for _ in folders:
        with ThreadPoolExecutor(3) as pool:
            checks = [pool.submit(assert_right, *loaded[number % len(loaded)], 1 + number % 5) for number in range(60)]
            loaded.pop(0)
        for check in checks:
            check.result()
    assert count("most waiting") > 1


def load_large_weights(folder, size):
    """The sessions are shared, so a second layer costs only its weights."""
    device = open_device("cuda", 1)
    first = load(folder, device)
    with counting("device bytes", "allocations") as moved:
        layers = [load(folder, device) for _ in range(3)]
    assert moved == {"device bytes": 3 * int(size), "allocations": 3}
    with counting("device bytes") as moved:
        layers.clear()
        gc.collect()
    assert moved == {"device bytes": -3 * int(size)}
    del first


def drop_layers_anywhere(folder):
    """The collector runs on any thread, which may be using another card, and it may run after the card has died."""
    from cuda.bindings import driver

    device = open_device("cuda", 1)
    layers = [load(folder, device) for _ in range(3)]

    def drop():
        with counting("device bytes") as moved:
            layers.pop()
            gc.collect()
        assert moved["device bytes"] < 0
        assert not int(driver.cuCtxGetCurrent()[1])

    for is_broken in (False, True):
        set_counter("broken", is_broken)
        with ThreadPoolExecutor(1) as another_thread:
            another_thread.submit(drop).result()


def chain_stages(folder):
    program, matrix = load_linear(folder)
    sizes = [1, 7, 2000, 2, 300, 6000, 1] * 3
    for length in (2, 3, 5):
        chain = stack([program] * length)
        with ThreadPoolExecutor(3) as pool:
            checks = [pool.submit(assert_right, chain, np.linalg.matrix_power(matrix, length), size) for size in sizes]
        for check in checks:
            check.result()
    assert count("most waiting") > 1


def send_halves(folder, watched):
    program, matrix = load_linear(folder)
    for dtype, rounding in ((FP16, 2**-11), (BF16, 2**-8)):
        pieces = [rows(tokens, 16, seed=tokens).astype(dtype) for tokens in (1, 9000, 5000)]
        x = np.concatenate(pieces)
        with counting("uploaded bytes", "downloaded bytes") as moved:
            y = program.run(pieces)
        assert y.dtype == dtype
        assert row_errors(y, x.astype("float64") @ matrix).max() < rounding
        # Each row also brings back a sum of squares for itself, and one for each tensor that is watched.
        downloaded = y.nbytes + 4 * (1 + int(watched)) * len(y)
        assert moved == {"uploaded bytes": x.nbytes, "downloaded bytes": pytest.approx(downloaded, abs=256)}


def overflow_in_our_own_stages(linear, block):
    """Products pass an overflow on, so only their result is watched. A norm or an activation could hide one."""
    program, matrix = load_linear(linear)
    x, layer = rows(3, 16) * np.array([[1], [1e19], [1]], "float32"), load(block, program.device)
    for part in ("block", "mlp", "up"):
        program.run(np.zeros((100, 16), FP16))  # Kernels that do not run here leave what was in their buffers.
        y = layer.programs[Variant(part)].run(x[:, :8].copy())
        assert np.isnan(y).all(axis=1).tolist() == [False, True, False], part
    x[2] = np.sign(matrix[:, 0]) * 3e38
    y = program.run(x)
    assert all(row_errors(y[row], x[row] @ matrix) < 1e-5 for row in (0, 1))
    assert np.isnan(y[2]).all()


def refuse_too_many_scores(folder):
    program = load(folder, open_device("cuda", 1)).programs[BLOCK]
    with pytest.raises(ValueError, match="more than CUDA's kernels can count"):
        program.run(np.zeros((1, 46341, program.d_in), "float32"))


def overflow(folder):
    program, matrix = load_linear(folder)
    chain = stack([program] * 2)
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
    chain = stack([program] * 3)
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
