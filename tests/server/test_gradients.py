"""The route `gradient`, and attributions, on a running server."""

import numpy as np
import pytest
import torch

from ffnserve import Client, InvalidRequestError, LocalClient, ModelChangedError
from ffnserve_export import export
from ffnserve_models import FeedForward, MixtureOfExperts
from tests.support import NPY, by_autograd, hosted, npy, randomised, row_error, rows

X, GRAD_Y = rows(6, 8), rows(6, 8, seed=1)
EDITS = {"edit": {3: 4.5}, "scale": {5: -2.0}, "add": {5: 1.0, 20: 0.5}}


def edited(hidden, first=0):
    factors, offsets = torch.ones(64), torch.zeros(64)
    factors[[3, 5]], offsets[[3, 5, 20]] = torch.tensor([0, -2.0]), torch.tensor([4.5, 1.0, 0.5])
    span = slice(first, first + hidden.shape[-1])
    return hidden * factors[span] + offsets[span]


@pytest.fixture(scope="module", params=["auto", "onnxruntime"])
def client(request, repository):
    with hosted(repository, engine=request.param) as server, Client(server.url) as client:
        yield client


def test_each_part_has_its_gradient(client, modules):
    block, hidden = modules["block"], rows(6, 32, seed=2)
    for part, function, x, grad_y in [
        ("block", block, X, GRAD_Y),
        ("mlp", block.mlp, X, GRAD_Y),
        ("up", block.mlp._up, X, hidden),
        ("down", block.mlp._down, hidden, GRAD_Y),
    ]:
        assert row_error(client.gradient("block", x, grad_y, 0, part), by_autograd(function, x, grad_y, "f4")) < 1e-5


def test_edits_and_attributions_match_a_hook(client, modules):
    block, seen = modules["block"], []

    def hook(_, given):
        seen.append(hidden := edited(given[0]))
        hidden.retain_grad()
        return hidden

    with block.mlp.down_proj.register_forward_pre_hook(hook):
        expected = by_autograd(block, X, GRAD_Y, "f4")
    assert row_error(client.gradient("block", X, GRAD_Y, **EDITS), expected) < 1e-5
    products = (seen[0] * seen[0].grad).detach()
    indices, values = client.neurons("block", X, top_k=4, grad_y=GRAD_Y, **EDITS)
    assert np.array_equal(indices, products.abs().topk(4).indices)
    assert row_error(values, products.gather(1, torch.tensor(indices)).numpy()) < 1e-5


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_a_mixtures_edits_and_attributions_match_hooks(tmp_path, engine):
    mixture, seen = randomised(MixtureOfExperts(8, 4, 5, 2, d_shared=6)), {}
    export(mixture, tmp_path / "m")
    for number, expert in enumerate(mixture._every_expert()):

        def hook(_, given, first=4 * number):
            seen[first] = hidden = edited(given[0], first)
            hidden.retain_grad()
            return hidden

        expert.down_proj.register_forward_pre_hook(hook)
    with LocalClient(tmp_path / "m", engine=engine) as client:
        assert row_error(client.gradient("m", X, GRAD_Y, **EDITS), by_autograd(mixture, X, GRAD_Y, "f4")) < 1e-5
        values = client.neurons("m", X[:1], neurons=range(26), grad_y=GRAD_Y[:1], **EDITS).values
    seen.clear()
    by_autograd(mixture, X[:1], GRAD_Y[:1], "f4")
    expected = np.zeros((1, 26))
    for first, hidden in seen.items():
        expected[:, first : first + hidden.shape[1]] = (hidden * hidden.grad).detach()
    assert row_error(values, expected) < 1e-5


def test_the_result_is_of_the_inputs_kind_whatever_the_gradients_type(client, modules):
    x, grad_y = torch.tensor(rows(2, 3, 8)).bfloat16(), torch.tensor(rows(2, 3, 3, seed=1)) * 1e-9
    grad_x = client.gradient("narrow", x, grad_y)
    assert (grad_x.dtype, grad_x.shape) == (x.dtype, x.shape)
    expected = by_autograd(modules["narrow"], x.float().numpy(), grad_y.numpy(), "f4")
    assert row_error(grad_x.float().numpy(), expected) < 1e-2
    assert client.gradient("narrow", X[:0], rows(0, 3)).shape == (0, 8)


def test_what_has_no_gradient_is_refused_by_name(client, server):
    for model, phrase in [("own", "opaque"), ("amlp", "mixes tokens")]:
        reply = server.post(f"/v1/models/{model}/layers/0/gradient", npy(rows(2, 16)), NPY)
        reply.refused(422, "no_gradient", model, phrase)
    for x, grad_y in [(X, GRAD_Y[:5]), (rows(6, 7), rows(6, 9)), (rows(2, 3, 8), rows(3, 2, 8))]:
        with pytest.raises(InvalidRequestError, match="same tokens"):
            client.gradient("block", x, grad_y)


def test_the_kernels_need_no_file_for_a_gradient_and_onnxruntime_says_when_its_files_have_gone(tmp_path):
    export(mlp := FeedForward(8, 16), tmp_path / "m")
    with LocalClient(tmp_path / "m") as ours, LocalClient(tmp_path / "m", engine="onnxruntime", retries=0) as other:
        export(FeedForward(8, 16), tmp_path / "m", force=True)
        assert row_error(ours.gradient("m", X, GRAD_Y), by_autograd(mlp, X, GRAD_Y, "f4")) < 1e-5
        with pytest.raises(ModelChangedError, match="files have changed"):
            other.gradient("m", X, GRAD_Y)
