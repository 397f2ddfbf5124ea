"""Small values keep their own accuracy, and export looks at rows of every size."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ffnserve_export import export
from tests.support import Function, computed, hosted, row_error, rows

TAILS = [
    *(torch.sigmoid, functional.silu, functional.logsigmoid, functional.softplus, functional.mish, torch.erfc),
    *(functional.elu, functional.selu, lambda x: functional.celu(x, 2.0), lambda x: torch.expm1(x.clamp(max=50))),
    *(lambda x: torch.log1p(x.abs()), lambda x: torch.logaddexp(x, x * 0), torch.tanh),
]


def test_a_small_constant_is_not_optimised_away(tmp_path):
    def norm(inner, x):
        return inner(x / ((x * x).mean(-1, keepdim=True) + 1e-8).sqrt()) + (x * 1.000002 - x) + (x - 1e-9) / 0.999998

    module, x = Function(norm).eval(), np.concatenate([rows(4, 8) * 1e-4, np.zeros((1, 8), "f4"), rows(2, 8)])
    with hosted(export(module, tmp_path / "m", d_in=8)) as server:
        assert row_error(server.transform("m", x), computed(module, x)) < 1e-6


def test_each_function_keeps_its_relative_accuracy_in_its_tails(tmp_path):
    module = Function(lambda _, x: torch.cat([function(x) for function in TAILS], -1))
    sizes = np.concatenate([np.logspace(-12, 0, 25), np.arange(2, 80), [1e3]])
    x = np.concatenate([-sizes, sizes]).astype("f4")[:, None]
    with hosted(export(module, tmp_path / "m", d_in=1)) as server:
        np.testing.assert_allclose(server.transform("m", x), computed(module, x), rtol=1e-5, atol=1e-36)


@pytest.mark.parametrize(
    ("size", "is_there"),
    [(0, lambda size: size == 0), (1e-4, lambda size: (size > 1e-6) & (size < 1e-2)), (100, lambda size: size > 50)],
)
def test_a_difference_on_rows_of_one_size_is_found(tmp_path, size, is_there):
    def function(inner, x):
        wrong = is_there(x.abs().amax(-1, keepdim=True)) * float(torch.compiler.is_exporting())
        return inner(x) * (1 + wrong * 1e-3)

    with pytest.raises(ValueError, match=f"on rows of size {size:g}, differs from PyTorch"):
        export(Function(function), tmp_path / "m", d_in=8)


def test_rounding_that_pytorch_has_too_is_no_reason_to_refuse(tmp_path):
    def function(inner, x):
        parts = torch.sin(inner(x)), functional.softplus(x) - np.log(2), x.softmax(-1), torch.log(1 + x * x)
        return torch.cat([*parts, x / x.norm(dim=-1, keepdim=True)], -1)

    module, x = Function(function, nn.Linear(8, 8, bias=False)), rows(5, 8)
    with hosted(export(module, tmp_path / "m", d_in=8)) as server:
        assert row_error(server.transform("m", x), computed(module, x)) < 1e-5
