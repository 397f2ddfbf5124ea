"""The kernels against PyTorch in float64. A read or write out of bounds ends the process, which fails the test."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llvmlite import binding

from ffnserve_export.frontends.blocks import convert_gmlp
from ffnserve_export.frontends.converter import Options
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts, Routing
from ffnserve_models.blocks.feed_forward import ACTIVATIONS, GATED, PLACEMENTS
from ffnserve_models.blocks.sparse import NORMALISATIONS, SparseCoder, SparseMLP
from ffnserve_server import openmp
from ffnserve_server.engine import row_errors
from ffnserve_server.engine.kernels.codegen.compiler import Compiler
from ffnserve_server.engine.kernels.codegen.target import Target
from ffnserve_server.engine.pool import Pool
from tests.kernels import test_quantised
from tests.kernels.rig import (
    HOST,
    NEON,
    TARGETS,
    compiled,
    hidden_layer,
    in_float64,
    on_kernels,
    passing_through,
    rigged,
    run,
    setting,
)
from tests.support import ROOT, randomised, row_error, rows

# Around the edges of vectors, panels, groups and runs, and anywhere between.
WIDTHS = st.sampled_from([5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 511, 512, 513, 1031]) | st.integers(3, 200)
TOKENS = st.sampled_from([1, 2, 6, 7, 25, 96, 97, 200]) | st.integers(1, 20)
THREADS, SIDES = st.integers(1, 5), st.sampled_from(["first", "last"])
FLOATS = [name for name, row in FORMATS.items() if not row.is_quantised]


@st.composite
def blocks(draw):
    d_model, residual = draw(WIDTHS), draw(st.booleans())
    activation, bias = draw(st.sampled_from([*ACTIVATIONS, *GATED])), draw(st.booleans())
    mlp = FeedForward(d_model, draw(WIDTHS), activation, d_model if residual else draw(WIDTHS), bias)
    norm, placement = draw(st.sampled_from(["layer", "rms", None])), draw(st.sampled_from(PLACEMENTS))
    eps, layer_scale = draw(st.sampled_from([1e-5, 0.5])), draw(st.sampled_from([None, 1.0]))
    return randomised(Block(mlp, norm, placement, eps=eps, residual=residual, layer_scale=layer_scale))


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=20)
@given(blocks(), TOKENS, THREADS, SIDES, st.data())
def test_any_block_matches_float64_with_its_neurons_and_edits(target, storage, block, tokens, threads, side, data):
    x, d_ff = rows(tokens, block.mlp.d_model), block.mlp.d_ff
    place = data.draw(st.integers(0, tokens * d_ff - 1))

    def edited(x):
        hidden = exact.mlp._up(exact._before(x))
        hidden.view(-1)[place] = 3.0
        return exact._after(exact.mlp._down(hidden), x)

    with rigged(TARGETS[target], side):
        layer, exact = on_kernels(block, storage, threads)
        found = [
            (run(layer, x), exact),
            (run(layer, x, "mlp"), exact.mlp),
            (hidden_layer(layer, x, d_ff), lambda x: exact.mlp._up(exact._before(x))),
            (run(layer, x, **setting([place], [3.0])), edited),
        ]
    for actual, function in found:
        assert row_errors(actual, in_float64(function, x)).max() < 1e-5
    (up, _), (down, _) = (layer.matrices[name, False](0) for name in ("up_proj", "down_proj"))
    neuron = place % d_ff
    assert np.allclose(up.row(neuron), exact.mlp.up_proj.weight[neuron].detach(), rtol=1e-6, atol=0)
    assert np.allclose(down.column(neuron), exact.mlp.down_proj.weight[:, neuron].detach(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("widths", [(1, 1, 1), (2, 1, 3), (1, 2, 1), (3, 70, 2)])
def test_the_narrowest_layers_stay_in_bounds(target, widths):
    mlp, x = randomised(FeedForward(widths[0], widths[1], "swiglu", widths[2])), rows(7, widths[0])
    for storage in FORMATS:
        with rigged(TARGETS[target]):
            layer, exact = on_kernels(mlp, storage)
            assert row_errors(run(layer, x), in_float64(exact, x)).max() < 1e-5


@st.composite
def coders(draw):
    d_in, groups, size = draw(WIDTHS), draw(st.sampled_from([1, 1, 3, 16])), draw(WIDTHS)
    keep = draw(st.sampled_from([0, 1, 2, size // 10, size - 1]))
    undo, jump = draw(st.booleans()), not keep and draw(st.booleans())
    mlp = SparseMLP(d_in, groups * size, d_in if undo else draw(WIDTHS), jump, keep, groups)
    normalisation = draw(st.sampled_from(NORMALISATIONS))
    return randomised(SparseCoder(mlp, normalisation, undo, centre=draw(st.booleans()), skip=draw(st.booleans())))


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=40)
@given(coders(), st.sampled_from(FLOATS), TOKENS, THREADS, SIDES)
def test_any_sparse_coder_matches_float64(target, coder, storage, tokens, threads, side):
    x = rows(tokens, coder.mlp.d_model) * 3 + 1
    with rigged(TARGETS[target], side):
        layer, exact = on_kernels(coder, storage, threads)
        if coder.mlp.jumps:  # Within rounding of a jump, either side is right.
            x = x[in_float64(lambda x: exact.mlp.margin(exact._before(x)), x) > 1e-5]
            assume(len(x))
        y, features = run(layer, x), hidden_layer(layer, x, coder.mlp.d_ff)
    assert row_errors(y, in_float64(exact, x)).max() < 1e-5
    assert row_errors(features, in_float64(lambda x: exact.mlp._up(exact._before(x)), x)).max() < 1e-5


def test_top_k_keeps_the_first_of_equal_features_and_never_more_than_k():
    mlp = SparseMLP(40, 40, 40, keep=3)
    mlp.up_proj.weight.data, mlp.up_proj.bias.data = torch.eye(40), torch.zeros(40)
    x = np.zeros((3, 40), "float32")
    x[0], x[1, [5, 20, 21, 39]], x[2, 7] = 1, [2, 2, 2, 9], 4
    features = hidden_layer(on_kernels(mlp)[0], x, 40)
    assert [row.nonzero()[0].tolist() for row in features] == [[0, 1, 2], [5, 20, 39], [7]]


@pytest.mark.parametrize("storage", FLOATS)
def test_a_top_k_coder_reads_only_the_decoder_rows_that_fired(storage):
    mlp, x = randomised(SparseMLP(16, 600, 100, keep=4)), rows(9, 16)
    exact = on_kernels(mlp, storage)[1]
    expected, silent = in_float64(exact, x), ~in_float64(exact._up, x).any(0)
    mlp.down_proj.weight.data[:, silent] = torch.nan  # Even times zero, one of these would spoil the answer.
    assert row_error(run(on_kernels(mlp, storage)[0], x), expected) < 1e-5


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_a_row_has_the_same_bits_whatever_its_neighbours_and_the_threads(storage, activation):
    block, x = randomised(Block(FeedForward(97, 1100, activation), "layer")), rows(110, 97)
    block.mlp.up_proj.bias.data -= 1.1  # With ReLU, some rows are now sparse enough to skip weights, and some not.
    x[1], x[2], x[3] = x[1] * 1e6, np.nan, 0
    with rigged():
        together = run(on_kernels(block, storage, threads=3)[0], x)
        layer = on_kernels(block, storage)[0]
        for size in (1, 2, 5, 13):
            apart = np.concatenate([run(layer, x[start : start + size]) for start in range(0, len(x), size)])
            assert np.array_equal(apart, together, equal_nan=True)
    assert np.isfinite(together).all(axis=1).tolist() == [row != 2 for row in range(len(x))]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_far_into_their_tails(target, activation):
    extremes = [0, 1e-30, -1e-30, 100, -100, 1e30, -1e30, 3e38, -3e38]
    x = np.concatenate([np.linspace(-8, 8, 4001), extremes]).astype("float32")[:, None]
    with rigged(TARGETS[target]):
        y = run(on_kernels(passing_through(activation))[0], x)
    # PyTorch's GELUs subtract from 1, which leaves nothing of the tail even in float64.
    precise = {
        "gelu": lambda x: x * torch.special.erfc(-x / 2**0.5) / 2,
        "gelu_tanh": lambda x: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    }
    expected = in_float64(precise.get(activation, ACTIVATIONS[activation]), x)
    expected[expected > np.finfo("float32").max] = np.inf  # A square can overflow, and must then say so.
    assert np.allclose(y, expected, rtol=1e-5, atol=1e-35)
    assert np.allclose(y[np.abs(x) < 2], expected[np.abs(x) < 2], rtol=1e-6, atol=1e-35)


@pytest.mark.parametrize("target", TARGETS)
def test_every_fp16_weight_is_widened_exactly(target):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].astype(np.float32)
    mlp = FeedForward(1, 1, d_out=len(values), bias=False)
    mlp.up_proj.weight.data, mlp.down_proj.weight.data = torch.ones(1, 1), torch.tensor(values)[:, None]
    with rigged(TARGETS[target]):
        assert np.array_equal(run(on_kernels(mlp, "fp16")[0], np.ones((1, 1)))[0], values)


def test_a_long_sum_stays_accurate():
    mlp, x = FeedForward(4, 200_000, d_out=4), np.ones((1, 4), "float32")
    for parameter in mlp.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1)
    layer, exact = on_kernels(mlp)
    assert row_error(run(layer, x), in_float64(exact, x)) < 2e-6


def test_the_guard_pages_catch_a_kernel_that_steps_outside():
    script = """
import numpy as np
from ffnserve_server.engine.kernels.codegen.code import Code
from tests.kernels import rig

Code.spans = lambda code, width: (code.span_at(start, start + 99) for start in code.range(0, width, code.lanes))
with rig.rigged():
    rig.run(rig.on_kernels(rig.passing_through("relu"))[0], np.ones((1, 1)))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode in (-signal.SIGSEGV, -signal.SIGBUS)


def test_every_kernel_compiles_for_neon(monkeypatch):
    objects = []
    monkeypatch.setattr(Compiler, "_link", lambda _, code, name: objects.append(code) or len(objects))
    monkeypatch.setattr("ffnserve_server.engine.kernels.backend.compiler_for", Compiler)
    blocks = [Block(FeedForward(40, 40, name), "layer", "sandwich", layer_scale=1) for name in ("geglu", "silu")]
    blocks += [SparseCoder(SparseMLP(8, 40, 8, jump, 2), "layer_norm", True, True, True) for jump in (False, True)]
    with rigged(NEON), torch.no_grad():
        for block, storage in [*((blocks[0], name) for name in FORMATS), *((block, "bf16") for block in blocks[1:])]:
            on_kernels(block, storage)
        for rule in (Routing("sparse_mixer"), Routing("sigmoid", choice_bias=True, groups=2, group_best=2)):
            mixture = MixtureOfExperts(8, 40, 4, 2, routing=rule, d_shared=8, shared_gate=True, clamp=(1.7, 7.0))
            on_kernels(mixture, "bf16")
        gmlp = next(convert_gmlp(GMLP(8, 16, 4, attention_dim=4), Options()))
        compiled(gmlp.graph, Tensors(gmlp.converter.tensors), is_sequence=True)
    with rigged(NEON._replace(features=NEON.features | {"dotprod"})):
        test_quantised.on_kernels(test_quantised.with_codes(FeedForward(8, 8), test_quantised.FORMS["IQ4_XS"]))
    aarch64 = (183).to_bytes(2, "little")
    assert len(objects) > 30
    assert all(code[:4] == b"\x7fELF" and code[18:20] == aarch64 for code in objects)


@pytest.mark.skipif(not HOST.is_x86, reason="names a CPU of x86")
def test_a_feature_that_the_cpus_name_implies_is_not_used_if_the_host_lacks_it(monkeypatch):
    reported = binding.FeatureMap({name: name in ("sse", "sse2", "64bit") for name in binding.get_host_cpu_features()})
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: reported)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "skylake-avx512")
    adding = "define <16 x float> @f(<16 x float> %x) { %y = fadd <16 x float> %x, %x  ret <16 x float> %y }"
    assembly = Compiler(Target.host())._machine.emit_assembly(binding.parse_assembly(adding))
    assert "addps" in assembly and "vaddps" not in assembly


@pytest.mark.skipif(not openmp.runtime(), reason="this PyTorch does not use GNU's OpenMP")
@pytest.mark.parametrize("team", [2, 3, 5])
def test_a_borrowed_openmp_team_gives_the_same_bits_and_ours_stays_asleep(team, monkeypatch):
    x = rows(50, 70)
    with rigged():
        layer, _ = on_kernels(randomised(FeedForward(70, 300, "swiglu")), threads=2)
        expected = run(layer, x)
        monkeypatch.setattr(Pool, "lend", lambda *_: pytest.fail("our own threads were woken"))
        monkeypatch.setattr(openmp.loan, "threads", team)
        assert all(np.array_equal(run(layer, x), expected) for _ in range(20))
