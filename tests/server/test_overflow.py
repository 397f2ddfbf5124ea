"""An overflow inside a layer is refused, for its own request alone, wherever something could have hidden it."""

import numpy as np
import pytest
import torch

from ffnserve_export import export
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import Block, FeedForward
from ffnserve_models.blocks.sparse import SparseCoder, SparseMLP
from tests.kernels.rig import hidden_layer, on_kernels, run
from tests.support import NPY, computed, hosted, npy, randomised, row_error, rows

ENGINES = ["auto", "onnxruntime"]


def cancelling(mlp):
    """For inputs of 3e38, the first neuron is truly 3e38, but its sum reaches minus infinity on the way."""
    mlp = randomised(mlp)
    with torch.no_grad():
        for projection in filter(None, (mlp.up_proj, mlp.gate_proj)):
            projection.weight.zero_()
        (mlp.gate_proj or mlp.up_proj).weight[0] = torch.tensor([-1.0, -1, 1, 1, 1, 0, 0, 0])
    return mlp


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["block", "own", "amlp"])
def test_a_norm_whose_squares_overflow_does_not_answer_with_zeros(repository, modules, engine, name):
    x = rows(3, 8)
    with hosted(repository, engine=engine) as server:
        assert row_error(server.transform(name, x * 1e15), computed(modules[name], x * 1e15)) < 1e-5
        x[1] *= 1e20
        token = "token 0" if name == "amlp" else "token 1"
        server.post(f"/v1/models/{name}/transform", npy(x), NPY).refused(422, "non_finite_result", token)
        if name == "block":
            server.post("/v1/models/block/layers/0/neurons", npy(x), NPY).refused(422, "non_finite_result")


def test_an_overflow_that_relu_or_a_later_norm_would_hide_is_refused(tmp_path):
    export(Block(cancelling(FeedForward(8, 4)), "rms", "out", residual=False), tmp_path / "m")
    for engine in ENGINES:
        with hosted(tmp_path / "m", engine=engine) as server:
            for query, x in (("part=mlp", np.full((1, 8), 3e38, "float32")), ("edit=1:1e25", rows(1, 8))):
                server.post(f"/v1/models/m/transform?{query}", npy(x), NPY).refused(422, "non_finite_result")


@pytest.mark.parametrize(
    "mlp",
    [
        *(FeedForward(8, 40, name) for name in ("relu", "gelu", "gelu_tanh", "silu", "reglu")),
        SparseMLP(8, 40, 8, keep=2),
        SparseMLP(8, 40, 8, jump=True),
    ],
    ids=lambda mlp: mlp.extra_repr(),
)
def test_no_activation_or_choice_of_features_hides_an_overflow(mlp):
    layer, x = on_kernels(cancelling(mlp))[0], np.array([[3e38] * 8, [1] * 8], "float32")
    for result in (run(layer, x), hidden_layer(layer, x, 40)[:, 5:]):
        assert np.isfinite(result).tolist() == [[finite] * result.shape[1] for finite in (False, True)]


@pytest.mark.parametrize("normalisation", ["layer_norm", "constant_norm_rescale"])
def test_a_coders_normalisation_hides_no_overflow(normalisation):
    coder = randomised(SparseCoder(SparseMLP(8, 40, 8), normalisation, undo=False, centre=True, skip=False))
    assert not np.isfinite(run(on_kernels(coder)[0], rows(1, 8) * 1e20)).any()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("precision", FORMATS)
def test_no_precision_rounds_an_overflow_into_a_number(lowered, precision, engine):
    with hosted(lowered(precision) / "block", engine=engine) as server:
        for size in (1e21, 1e30):  # The gate's product is infinite.
            reply = server.post("/v1/models/block/transform?part=mlp", npy(rows(1, 8) * size), NPY)
            reply.refused(422, "non_finite_result")
