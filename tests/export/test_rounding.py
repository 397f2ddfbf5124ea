import pytest
import torch

from ffnserve_export.rounding.codes import stored
from ffnserve_ir.weight_formats import FORMATS

INT4 = FORMATS["int4"]


def restored(weight, samples=None):
    return torch.tensor(stored(weight, INT4, samples).values())


def plainly(weight):
    groups = weight.unflatten(1, (-1, 32))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / 15
    zeros = (-low / scales).round()
    return ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).flatten(1)


def test_the_search_beats_plain_rounding_at_any_size_of_weight():
    weight = torch.randn(64, 256)
    for size in (1e-25, 1, 1e25):
        assert (restored(weight * size) / size - weight).norm() < 0.97 * (plainly(weight) - weight).norm()


def test_samples_lower_the_error_on_other_inputs_like_them():
    weight, mixing = torch.randn(32, 2112), torch.randn(100, 2112)
    samples, others = torch.randn(500, 100) @ mixing, torch.randn(500, 100) @ mixing
    errors = [(others @ (found - weight).T).norm() for found in (restored(weight, samples), plainly(weight))]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("samples", [None, torch.zeros(9, 40), torch.ones(9, 40)])
def test_zeros_and_constants_survive(samples):
    weight = torch.tensor([0.0, 1.0, -2.5])[:, None].expand(3, 40)
    assert torch.allclose(restored(weight, samples), weight, atol=1e-6)
