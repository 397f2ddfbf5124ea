"""The kernels on the codes of quantised checkpoints, for every kind, group, type of scale and target."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ffnserve_export.frontends.blocks import formula_of
from ffnserve_export.quantised import quantised_tensors
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import FeedForward
from ffnserve_models.blocks.matrices import Quantised
from ffnserve_models.readers.filling import filled
from ffnserve_server.engine.cpu import Cpu
from ffnserve_server.engine.kernels.feed_forward import FeedForwardKernels
from tests.kernels.rig import TARGETS, hidden_layer, in_float64, rigged, run
from tests.support import row_error, rows

FORMS = [
    ("fp8", 128, torch.float32, False),
    ("mxfp4", 32, torch.uint8, False),
    ("int8", 10_000, torch.float16, False),
    ("int4", 32, torch.bfloat16, True),
]


def random_matrix(outputs, inputs, kind, group, scale_type, has_zeros):
    count, grid = 16 if "4" in kind else 256, (outputs, -(-inputs // group))
    codes = torch.randint(count, (outputs, inputs), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes % 128 == 127] = 0  # These two are NaN.
    scales = torch.randint(116, 120, grid) if scale_type == torch.uint8 else (torch.rand(grid) + 0.5) / 500
    zeros = torch.randint(count, grid, dtype=torch.uint8) if has_zeros else None
    return Quantised(kind, codes, scales.to(scale_type), zeros, group)


def as_array(tensor):
    return tensor.float().numpy().astype(FORMATS["bf16"].dtype) if tensor.dtype == torch.bfloat16 else tensor.numpy()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form[0])
def test_every_code_is_widened_exactly_and_a_row_is_the_same_in_any_batch(target, form):
    torch.manual_seed(0)
    d_model, d_ff, x = 601, 75, rows(15, 601)
    shapes = {"up_proj.weight": (d_ff, d_model), "down_proj.weight": (d_model, d_ff)}
    state = {name: random_matrix(*shape, *form) for name, shape in shapes.items()}
    mlp = filled(FeedForward(d_model, d_ff, "relu", bias=False), state, "test")
    tensors = {
        f"{name}.{kind}": as_array(tensor)
        for name, linear in mlp.named_children()
        for kind, tensor in quantised_tensors(linear).items()
    }
    spec = SimpleNamespace(d_in=d_model, d_out=d_model, d_hidden=d_ff, formula=formula_of(mlp))
    with rigged(TARGETS[target]):
        layer = FeedForwardKernels(Cpu(2).kernels, spec, spec.formula, tensors)
        y, each_input = run(layer, x), hidden_layer(layer, np.eye(d_model, dtype="f4"), d_ff)
        assert all(np.array_equal(run(layer, x[:count]), y[:count]) for count in range(1, 8))
    assert np.array_equal(each_input, mlp.up_proj.weight.data.T.relu())
    assert np.array_equal(layer.neuron_weights(0).up.row(70), mlp.up_proj.weight.data[70])
    assert row_error(y, in_float64(mlp.double(), x)) < 1e-6
