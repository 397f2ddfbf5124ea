"""Quantised matrices on onnxruntime. The CPU provider gives the numbers of the models that are built for CUDA."""

import pickle

import pytest
import torch

from ffnserve.inspecting.memory import matrix_bytes
from ffnserve_export import export
from ffnserve_ir import operations as ops
from ffnserve_ir.graph import GraphBuilder
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import MixtureOfExperts
from ffnserve_server.engine.cuda.advice import widened_codes
from ffnserve_server.engine.cuda.edges import TARGET
from ffnserve_server.engine.onnx.builder import OnnxBuilder, Target
from ffnserve_server.engine.onnx.sessions import open_session, session_options
from tests.cuda.scenarios import run_graphs, run_mixtures
from tests.kernels import test_quantised
from tests.kernels.test_quantised import random_matrix, with_codes
from tests.support import row_error, rows

FORMS = test_quantised.FORMS | {
    "our int8": {"kind": "int8", "block": 32, "scales": "f4"},
    "our int4": {"kind": "int4", "block": 32, "scales": "f4", "zeros": True},
    "int3 with zeros": {"kind": "int3", "block": 32, "zeros": True},
    "int8 by rows with zeros": {"kind": "int8", "block": 10_000, "zeros": True},
    "Q4_K": {"kind": "int4", "block": 256, "offsets": True, "factors": ("u2", 8)},
}
WIDENED = {"fp8", "int8 with zeros"}  # The second has blocks of 8.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def product(matrix, precision, target):
    builder = OnnxBuilder(target)
    x = builder.rounded(builder.input("x", ["tokens", matrix.inputs]), precision)
    builder.output("y", builder.wide(builder.product(x, "m", matrix, None, precision)), ["tokens", len(matrix)])
    return builder.finish()


@pytest.mark.parametrize("inputs", [480, 601])
@pytest.mark.parametrize("form", FORMS)
def test_the_precision_decides_how_exact_a_product_is_and_the_format_does_not(form, inputs):
    matrix, x = random_matrix(40, inputs, **FORMS[form]), rows(5, inputs)
    for precision, is_cpu, tolerance in [("fp32", False, 1e-5), ("fp32", True, 1e-5), ("int4", True, 2e-2)]:
        session = open_session(product(matrix, precision, Target(is_cpu)), session_options(), "CPUExecutionProvider")
        assert row_error(session.run(None, {"x": x})[0], x.astype("f8") @ matrix.values().T) < tolerance


@pytest.mark.parametrize("form", FORMS)
def test_inspect_and_the_log_say_what_the_card_is_given(form):
    matrix = random_matrix(40, 480, **FORMS[form])
    for precision in FORMATS:
        model = product(matrix, precision, TARGET)
        size = sum(array.size * dtype.itemsize for array, dtype in model.weight_inputs.values())
        assert size == matrix_bytes(matrix, precision, "cuda")
        assert (size >= 2 * 40 * 480) == (form in WIDENED) == bool(widened_codes([model]))


def test_the_log_gives_the_size_of_widened_weights():
    model = product(random_matrix(1000, 1024, **FORMS["fp8"]), "fp32", TARGET)
    assert "fp8 weights, so each such layer's will take 4.1 MB, which is 3.9 times" in widened_codes([model])


@pytest.mark.stand_in
def test_every_form_is_placed_on_cuda(play, tmp_path):
    graphs = []
    for precision in ("fp32", "fp16", "bf16"):
        builder, tensors = GraphBuilder(512), {}
        for name, form in FORMS.items():
            tensors |= random_matrix(16, 512, **form).tensors(name)
        products = [builder.add(ops.Linear(name, 16, precision), "x") for name in FORMS]
        graphs.append((builder.finish(builder.add(ops.Concat(), *products)), tensors))
    (tmp_path / "graphs").write_bytes(pickle.dumps(graphs))
    printed = play(run_graphs, tmp_path / "graphs", 1)
    assert "placed 3" in printed
    assert "no exact operator for these fp8 and int8 weights" in printed


@pytest.mark.stand_in
def test_experts_keep_their_codes_on_cuda_even_if_some_are_idle(play, tmp_path):
    mixture = with_codes(MixtureOfExperts(64, 32, 4, 2), {"kind": "int4", "block": 32, "offsets": True, "order": True})
    printed = play(run_mixtures, export(mixture, tmp_path / "m"))
    assert "placed 1" in printed
    assert "no exact operator" not in printed
