"""The kernels on the codes of quantised checkpoints, for every kind, group, type of scale and target."""

import numpy as np
import pytest
import torch

from ffnserve_export.frontends.blocks import convert_feed_forward
from ffnserve_export.frontends.converter import Options
from ffnserve_ir.matrix import StoredMatrix
from ffnserve_ir.tensors import Tensors
from ffnserve_models import FeedForward
from ffnserve_models.blocks.matrices import as_array
from ffnserve_models.readers.filling import filled
from tests.kernels.rig import TARGETS, compiled, hidden_layer, in_float64, rigged, run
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
    zeros = torch.randint(count, grid, dtype=torch.uint8).numpy() if has_zeros else None
    return StoredMatrix.of_codes(kind, codes.numpy(), as_array(scales.to(scale_type)), zeros, group)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form[0])
def test_every_code_is_widened_exactly_and_a_row_is_the_same_in_any_batch(target, form):
    torch.manual_seed(0)
    d_model, d_ff, x = 601, 75, rows(15, 601)
    shapes = {"up_proj.weight": (d_ff, d_model), "down_proj.weight": (d_model, d_ff)}
    state = {name: random_matrix(*shape, *form) for name, shape in shapes.items()}
    mlp = filled(FeedForward(d_model, d_ff, "relu", bias=False), state, "test")
    converted = convert_feed_forward(mlp, Options())
    assert converted.converter.storage() == form[0]
    with rigged(TARGETS[target]):
        layer = compiled(converted.graph, Tensors(converted.converter.tensors), threads=2)
        y, each_input = run(layer, x), hidden_layer(layer, np.eye(d_model, dtype="f4"), d_ff)
        assert all(np.array_equal(run(layer, x[:count]), y[:count]) for count in range(1, 8))
    assert np.array_equal(each_input, mlp.up_proj.weight.data.T.relu())
    assert np.array_equal(layer.matrices["up_proj", False](0)[0].row(70), mlp.up_proj.weight.data[70])
    assert row_error(y, in_float64(mlp.double(), x)) < 1e-6
