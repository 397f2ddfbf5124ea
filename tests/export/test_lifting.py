"""Users' modules and files: which are lifted onto the kernels, which stay opaque, and which are refused."""

import logging
import warnings

import numpy as np
import onnxruntime as ort
import pytest
import torch
from g_mlp_pytorch.g_mlp_pytorch import gMLPBlock
from onnxruntime.quantization import QuantType, quantize_static
from torch import nn
from torch.nn import functional

from ffnserve import InvalidRequestError, LocalClient
from ffnserve_export import export
from ffnserve_export.sources import open_source
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_models import GMLP, Block, FeedForward
from ffnserve_server.engine import row_errors
from tests.export.test_programs import ANY, as_onnx, as_pt2
from tests.support import Function, computed, randomised, row_error, rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ACTIVATIONS = [
    *(
        nn.ReLU(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.LeakyReLU(0.2),
        nn.PReLU(),
        nn.ELU(0.5),
    ),
    *(nn.SELU(), nn.CELU(2), nn.Softplus(2), nn.Mish(), nn.ReLU6(), nn.Hardswish(), nn.Hardsigmoid(), nn.Softsign()),
    nn.GLU(),
]


def every_activation(inner, x):
    hidden = inner[0](x)
    return torch.cat([activation(hidden) for activation in inner[1:]], -1)


def gated_residual(inner, x):
    normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return functional.normalize(x + inner[2](functional.silu(inner[0](normed)) * inner[1](normed)))


def gmlp_with_convolution(inner, x):
    u, v = functional.gelu(inner[0](x)).chunk(2, -1)
    return x + inner[3](u * inner[2](inner[1](v)))


def as_client(module, tmp_path, route="module", shape=(2, 8), **options):
    if route == "module":
        return LocalClient(export(module, tmp_path / "m", d_in=shape[-1], **options))
    path = tmp_path / f"a.{route}"
    if route == "pt2":
        as_pt2(module, path, *shape, axes={0: ANY})
    else:
        as_onnx(module, path, *shape, opset_version=14, input_names=["x"], dynamic_axes={"x": [0]})
    open_source(str(path)).export(tmp_path / "m", None, "fp32")
    return LocalClient(tmp_path / "m")


LIFTED = {
    "classifier": lambda: nn.Sequential(
        *(nn.Linear(8, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Dropout(), nn.Linear(20, 9), nn.LayerNorm(9), nn.GELU()),
        *(nn.Linear(9, 3), nn.LogSoftmax(1)),
    ),
    "activations": lambda: Function(every_activation, nn.ModuleList([nn.Linear(8, 6), *ACTIVATIONS])),
    "gated": lambda: Function(gated_residual, nn.ModuleList([nn.Linear(8, 20), nn.Linear(8, 20), nn.Linear(20, 8)])),
    "convolutions": lambda: Function(
        lambda inner, x: inner(x[..., None, None]).flatten(1),
        nn.Sequential(nn.Conv2d(8, 5, 1), nn.ReLU(), nn.Conv2d(5, 1, 1)),
    ),
}


@pytest.mark.parametrize(("name", "route"), [*((n, r) for n in LIFTED for r in ("module", "onnx")), ("gated", "pt2")])
def test_known_operations_run_on_the_kernels(tmp_path, name, route):
    module, x = randomised(LIFTED[name]()), rows(40, 8)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    with as_client(module, tmp_path, route) as client:
        info = client.describe("m")
        assert (info["engine"], info["layers"][0]["d_hidden"]) == (
            "kernels",
            {"gated": 20, "convolutions": 5}.get(name),
        )
        assert row_errors(client.transform("m", x), computed(module, x)).max() < 1e-5


@pytest.mark.parametrize(
    ("build", "route"),
    [
        (lambda: gMLPBlock(dim=8, dim_ff=16, seq_len=8), "module"),  # It uses einsum, and is as long as it is wide.
        (lambda: gMLPBlock(dim=8, dim_ff=16, seq_len=8), "onnx"),
        (
            lambda: Function(
                gmlp_with_convolution,
                nn.ModuleList([nn.Linear(8, 16), nn.LayerNorm(8), nn.Conv1d(8, 8, 1), nn.Linear(8, 8)]),
            ),
            "module",
        ),
    ],
)
def test_other_peoples_gmlps_run_on_the_kernels(tmp_path, build, route):
    module, x = randomised(build()), rows(3, 8, 8)
    with as_client(module, tmp_path, route, (2, 8, 8), seq_len=8) as client:
        assert client.describe("m")["engine"] == "kernels"
        assert row_error(client.transform("m", x), computed(module, x)) < 1e-5


def test_a_lifted_module_has_neurons_and_its_mlp_is_still_all_of_it(tmp_path):
    module, x = randomised(LIFTED["gated"]()), rows(5, 8)
    gate, up, down = module.inner
    with as_client(module, tmp_path) as client:
        neuron = client.neuron("m", 3)
        weights = gate.weight[3].tolist(), up.weight[3].tolist(), down.weight[:, 3].tolist()
        assert (neuron["gate_reads"], neuron["reads"], neuron["writes"]) == weights
        assert np.array_equal(client.transform("m", x, part="mlp"), client.transform("m", x))
        with down.register_forward_pre_hook(lambda _, given: given[0] * (1 + (torch.arange(20) == 3))):
            assert row_error(client.transform("m", x, scale={3: 2}), computed(module, x)) < 1e-5
        with pytest.raises(InvalidRequestError, match="needs its input too"):
            client.transform("m", rows(1, 20), part="down")


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda inner, x: inner(x) * ((inner(x) > 0).cumsum(-2) <= 64), "mixes positions in its CumSum"),
        (lambda inner, x: inner(x) * ((inner(x) > 0).cumsum(1) <= 64), "mixes positions in its CumSum"),
        (lambda inner, x: inner(x) * (torch.arange(x.shape[-2]) < 500)[:, None], "Range depends on their number"),
        (lambda inner, x: inner(x).clamp(max=1e6 / x.shape[-2]), "their number|number of rows"),
        (lambda inner, x: inner(x) * (x.amax(-2, keepdim=True) < 1e9), "mixes positions in its ReduceMax"),
        (lambda inner, x: inner(x) * 2 if x.shape[-2] > 128 else inner(x), "depends on the number of rows"),
        (lambda inner, x: inner(x) * 2 if len(x) % 1000 == 0 else inner(x), "depends on the number of rows"),
        (lambda inner, x: inner(x) * (1.001 if x.shape[-2] == 1 else 1), "differs from PyTorch"),
        (lambda inner, x: inner(x).half().float(), "rounds to float16"),
        (lambda inner, x: inner(x) - x.mean(1, keepdim=True), r"along axis 1.*dim=-1.*seq_len"),
        (lambda inner, x: inner(x).cumsum(1), r"along axis 1.*dim=-1.*seq_len"),
    ],
)
def test_what_could_change_with_the_batch_or_the_runtime_is_refused_by_name(tmp_path, function, phrase):
    with pytest.raises(ValueError, match=phrase):
        export(Function(function), tmp_path / "m", d_in=8)


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] > 128 else x + 1


def test_a_branch_on_a_size_is_refused_in_torchscript_too(tmp_path):
    with pytest.raises(ValueError, match="has an If"):
        export(torch.jit.script(Branching()), tmp_path / "m", d_in=8)


@pytest.mark.parametrize(
    "function",
    [
        lambda inner, x: inner(x).T.reshape(x.shape) * 0 + x,
        lambda inner, x: torch.cat([x[:64], inner(x[64:])]),
        lambda inner, x: inner(x) / torch.minimum(torch.tensor(1.0), 999 / torch.as_tensor(x.shape[0])),
    ],
)
def test_a_file_in_which_rows_could_mix_is_refused_though_no_probe_shows_it(tmp_path, function):
    with pytest.raises(ValueError, match="mixes positions"):
        as_client(Function(function).eval(), tmp_path, "onnx")


def test_other_work_on_axis_1_is_served_once_the_rows_are_declared(tmp_path):
    module, x = Function(lambda inner, x: inner(x).cumsum(1)), rows(5, 8)
    with LocalClient(export(torch.export.export(module, (torch.randn(2, 8),)), tmp_path / "m")) as client:
        assert client.describe("m")["engine"] == "onnxruntime"
        assert row_error(client.transform("m", x), computed(module, x)) < 1e-5


class Standardising(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.linear = nn.Buffer(2000 + torch.rand(8, dtype=torch.float64)), nn.Linear(8, 4)

    def forward(self, x):
        return self.linear(((x.double() - self.mean) * 10).to(self.linear.weight.dtype))


@pytest.mark.parametrize(("route", "dtype"), [("module", "float32"), ("pt2", "float32"), ("module", "float64")])
def test_what_a_module_computes_in_float64_is_computed_so(tmp_path, route, dtype):
    module = Standardising()
    module.linear.to(getattr(torch, dtype))
    x = (module.mean.numpy() + rows(50, 8) / 10).astype("f4")
    with as_client(module.eval(), tmp_path, route) as client:
        assert row_error(client.transform("m", x), computed(module, x)) < 1e-5


def test_a_hook_on_a_gmlp_is_served(tmp_path):
    stack, x = randomised(GMLP(8, 16, 6)), rows(2, 6, 8)
    hooks = {
        stack.blocks[0].mlp.unit: lambda _, __, y: y - y.mean(-2, keepdim=True),
        stack: lambda _, __, y: functional.normalize(y, dim=-1),
    }
    for module, hook in hooks.items():
        with module.register_forward_hook(hook), LocalClient(export(stack, tmp_path / "m", force=True)) as client:
            for given, y in zip(ragged := [x[0], x[1, :4]], client.transform("m", ragged), strict=True):
                assert row_error(y, computed(stack, given[None])[0]) < 1e-5
    # A hook on a projection cannot mix tokens unseen, so any length is still served.
    stack.blocks[0].mlp.up_proj.register_forward_hook(lambda _, __, y: y.sin())
    with LocalClient(export(stack, tmp_path / "m", force=True)) as client:
        assert row_error(client.transform("m", x[:, :4]), computed(stack, x[:, :4])) < 1e-5


def test_a_quantised_onnx_file_gives_what_onnxruntime_gives_with_no_optimisation(tmp_path):
    module, x = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 16)).eval(), rows(5000, 64)
    as_onnx(module, tmp_path / "a.onnx", 4, 64, input_names=["x"], dynamic_axes={"x": [0]})
    batches = iter([{"x": x[:64]}])
    samples = type("Samples", (), {"get_next": lambda _: next(batches, None)})()
    logging.disable(logging.WARNING)
    quantize_static(
        tmp_path / "a.onnx", tmp_path / "q.onnx", samples, activation_type=QuantType.QUInt8, reduce_range=True
    )
    logging.disable(logging.NOTSET)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = ort.InferenceSession(tmp_path / "q.onnx", options).run(None, {"x": x})[0]
    open_source(str(tmp_path / "q.onnx")).export(tmp_path / "m", None, "fp32")
    with LocalClient(tmp_path / "m") as client:
        assert row_error(client.transform("m", x), expected) < 1e-5


def test_a_bf16_module_with_weight_norm_exports(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        module, x = nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 4))).bfloat16(), rows(5, 8)
    with as_client(module, tmp_path) as client:
        assert module[0].weight_v.dtype == torch.bfloat16
        assert row_error(client.transform("m", x), computed(module.float(), x)) < 1e-5


def test_an_ill_conditioned_head_is_judged_by_float64_and_says_so(tmp_path):
    """Pairs of neurons nearly cancel, as in a head that was trained to read a small difference."""
    mlp, x = FeedForward(64, 400, "gelu", 4, bias=False), rows(50, 64)
    with torch.no_grad():
        mlp.up_proj.weight[200:] = mlp.up_proj.weight[:200] * 1.002
        mlp.down_proj.weight[:, 200:] = -mlp.down_proj.weight[:, :200]
    with LocalClient(export(mlp, tmp_path / "m")) as client:
        pytorch, exact = computed(mlp, x), computed(mlp.double(), x.astype("f8"))
        assert 1e-5 < row_errors(pytorch, exact).max() > row_errors(client.transform("m", x), exact).max() / 2
        assert "in float64, from which its own fp32 is" in client.describe("m")["measured_error"]["against"]
    assert read_manifest(tmp_path / "m").layers[0].reference.fp32_error > 1e-5


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Block(FeedForward(8, 16, "swiglu"), "rms").bfloat16(), (5, 8)),
        (lambda: GMLP(8, 16, 6, causal=True, attention_dim=4), (2, 5, 8)),
    ],
)
def test_stock_onnxruntime_opens_a_layers_standard_file(tmp_path, build, shape):
    module, x = randomised(build()), rows(*shape)
    folder = export(module, tmp_path / "m")
    session = ort.InferenceSession(folder / read_manifest(folder).layers[0].onnx)
    assert row_error(session.run(["y"], {"x": x})[0], computed(module.float(), x)) < 1e-5
