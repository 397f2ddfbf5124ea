"""Which engine serves what, and that each gives the same answers."""

import gc
import shutil

import numpy as np
import psutil
import pytest
from torch import nn

from ffnserve import Client, LocalClient
from ffnserve_export import export
from ffnserve_ir.weight_formats import FORMATS, TOLERANCES
from ffnserve_models import Block, FeedForward
from ffnserve_server.core.model import Model
from ffnserve_server.engine.cpu import Cpu
from tests.kernels.rig import rigged
from tests.support import ROOT, computed, hosted, randomised, row_error, rows, served, until

ENGINES = ["auto", "onnxruntime"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("precision", FORMATS)
def test_every_precision_serves_on_either_engine_and_on_several_threads(lowered, modules, precision, engine):
    with hosted(lowered(precision), engine=engine, threads=3) as server:
        client = Client(server.url)
        for name, x in (("block", rows(100, 8)), ("own", rows(100, 8)), ("amlp", rows(9, 12, 8))):
            info, expected = client.describe(name), computed(modules[name], x)
            assert info["engine"] == ("kernels" if name != "own" and engine == "auto" else "onnxruntime")
            assert (info["precision"], info["layers"][0]["storage"]) == (precision, precision)
            error = np.linalg.norm(client.transform(name, x) - expected) / np.linalg.norm(expected)
            assert error < TOLERANCES[precision] / 2
            assert precision == "fp32" or error > 1e-5


def test_both_engines_read_and_edit_the_same_neurons(repository):
    x, found = rows(50, 8), []
    for engine in ENGINES:
        with hosted(repository, engine=engine, threads=2) as server:
            client = Client(server.url)
            # Half of a ReLU's neurons are zero, so this ranks ties as well.
            top = client.neurons("narrow", x, top_k=16, edit={3: -9.0})
            found.append((top, client.transform("block", x, edit={0: 5.0}), client.neuron("block", 7)))
    (ours, our_rows, our_weights), (theirs, their_rows, their_weights) = found
    assert np.array_equal(ours.indices, theirs.indices)
    assert row_error(ours.values, theirs.values) < 1e-5
    assert row_error(our_rows, their_rows) < 1e-5
    assert our_weights == their_weights


def test_auto_falls_back_with_a_log_line_where_kernels_cannot_be_compiled(repository, modules, tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise OSError('no executable memory')")
    with served(repository / "block", env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.get("/v1/models/block").json()["engine"] == "onnxruntime"
        assert row_error(server.transform("block", rows(3, 8)), computed(modules["block"], rows(3, 8))) < 1e-5
    assert "kernels cannot be compiled here: no executable memory" in "".join(server.log)


class Clipped(FeedForward):
    def _up(self, x):
        return super()._up(x).clamp(max=50)


def with_hook(block):
    block.mlp.up_proj.register_forward_hook(lambda _, __, y: y.clamp(max=50))


def with_subclass(block):
    block.mlp = Clipped(8, 16)


def with_wrapped_projection(block):
    block.mlp.up_proj = nn.Sequential(block.mlp.up_proj, nn.Hardtanh(-50, 50))


def with_tied_weights(block):
    block.mlp.gate_proj.weight = block.mlp.up_proj.weight


def with_another_norm(block):
    block.output_norm = nn.Sequential(nn.LayerNorm(8, elementwise_affine=False))


def with_parametrised_weight(block):
    nn.utils.parametrizations.weight_norm(block.mlp.down_proj)


@pytest.mark.parametrize(
    "alter",
    [with_hook, with_subclass, with_wrapped_projection, with_tied_weights, with_another_norm, with_parametrised_weight],
)
def test_an_altered_block_keeps_its_parts_and_neurons_though_the_change_matters_only_on_large_rows(tmp_path, alter):
    block, x = Block(FeedForward(8, 16, "swiglu"), "rms", "out"), rows(5, 8) * 1000
    alter(block)
    with LocalClient(export(randomised(block), tmp_path / "m")) as client:
        assert client.describe("m")["engine"] == "kernels"
        for part, module in (("block", block), ("mlp", block.mlp), ("up", block.mlp._up)):
            assert row_error(client.transform("m", x, part=part), computed(module, x)) < 1e-5


def test_one_opaque_sequence_gets_every_thread_and_a_stack_starts_no_more(tmp_path):
    export(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), tmp_path / "m", d_in=8, seq_len=6)
    for folder, threads in ((tmp_path / "m", 3), (ROOT / "tests/export/format_2/amlp", 1)):
        stages = Model(folder, Cpu(3)).whole.stages
        assert {stage.session.get_session_options().intra_op_num_threads for stage in stages} == {threads}


@pytest.mark.parametrize("engine", ENGINES)
def test_sixty_layers_share_one_pool_which_sleeps_when_idle(repository, tmp_path, engine):
    for number in range(57):
        shutil.copytree(repository / "block", tmp_path / str(number))
    sources = tmp_path, repository / "amlp", repository / "own"
    # NumPy's own pool follows the machine's cores, and never runs here.
    with served(*sources, "--threads", 8, "--engine", engine, env={"OPENBLAS_NUM_THREADS": "1"}) as server:
        for name in ("0", "own", "56", "own"):
            server.transform(name, rows(5000, 8))
        process = psutil.Process(server.process.pid)
        assert 8 <= process.num_threads() < 20
        threads = [psutil.Process(thread.id) for thread in process.threads()] if psutil.LINUX else []
        until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))


def test_the_pool_passes_between_kernels_and_graphs_and_ends_with_its_device(repository):
    before = psutil.Process().num_threads()
    with rigged():
        device = Cpu(4)
        programs = [Model(repository / name, device).whole for name in ("block", "own")]
        expected = [program.run(rows(64, 8)) for program in programs]
        for _ in range(300):
            assert all(np.array_equal(each.run(rows(64, 8)), y) for each, y in zip(programs, expected, strict=True))
    del device, programs
    until(lambda: gc.collect() is not None and psutil.Process().num_threads() <= before, 20)
