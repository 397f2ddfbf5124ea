"""Files as other tools write them, and the choice of an output.

The files in keras/ are from Keras 3.16 through tf2onnx 1.17, each with an input and Keras's own answer.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from skl2onnx import to_onnx
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from ffnserve import LocalClient
from ffnserve_export import export
from ffnserve_export.sources import open_source
from tests.support import Function, command, computed, randomised, row_error, rows

pytestmark = pytest.mark.filterwarnings("ignore")
KERAS, X = Path(__file__).with_name("keras"), rows(40, 8)


def served(file, folder, x=X, **options):
    open_source(str(file), **options).export(folder / "m", None, "fp32", force=True)
    return answers(folder, x)


def answers(folder, x=X):
    with LocalClient(folder / "m", threads=1) as client:
        return client.transform("m", x)


def saved(module, path, shape=(2, 8), dynamic=0, **options):
    axes = {"x": {dynamic: "rows"}}
    torch.onnx.export(
        module, (torch.zeros(shape),), path, dynamo=False, input_names=["x"], dynamic_axes=axes, **options
    )
    return path


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (MLPClassifier((6,), max_iter=5), np.array(["cat", "dog", "owl", "owl"] * 10)),
        (make_pipeline(StandardScaler(), MLPClassifier((6,), "logistic", max_iter=5)), np.arange(40) % 2),
        (MLPRegressor(hidden_layer_sizes=(6,), activation="tanh", max_iter=5), rows(40, 3)),
    ],
)
def test_scikit_learn(model, targets, dtype, tmp_path):
    model.fit(X.astype(dtype), targets)
    onnx.save(to_onnx(model, X[:1].astype(dtype)), tmp_path / "m.onnx")
    expected = getattr(model, "predict_proba", model.predict)(X.astype(dtype))
    assert row_error(served(tmp_path / "m.onnx", tmp_path), expected) < 1e-5


@pytest.mark.parametrize("name", ["mlp", "conv", "pooling"])
def test_keras(name, tmp_path):
    with np.load(KERAS / f"{name}.npz") as stored:
        x, options = stored["x"].squeeze(), {"max_len": 9} if name == "pooling" else {}
        assert row_error(served(KERAS / f"{name}.onnx", tmp_path, x, **options), stored["y"]) < 1e-5


def test_static_quantisation_with_its_defaults(tmp_path, caplog):
    class Samples(CalibrationDataReader):
        batches = iter([{"x": X}])

        def get_next(self):
            return next(self.batches, None)

    caplog.set_level(logging.ERROR)
    module = nn.Sequential(nn.Linear(8, 32), nn.Sigmoid(), nn.Linear(32, 4), nn.Softmax(1))
    quantize_static(saved(module, tmp_path / "float.onnx"), tmp_path / "m.onnx", Samples())
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = ort.InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": X})
    assert row_error(served(tmp_path / "m.onnx", tmp_path), expected) < 1e-5


@pytest.mark.parametrize("opset", [7, 9, 11])
@pytest.mark.parametrize("last", [nn.Softmax(1), Function(lambda _, x: x.sigmoid().exp())])
def test_old_opsets(opset, last, tmp_path):
    module = randomised(nn.Sequential(nn.Linear(8, 16), nn.ELU(), nn.Hardtanh(), nn.Linear(16, 4), last))
    assert (
        row_error(served(saved(module, tmp_path / "m.onnx", opset_version=opset), tmp_path), computed(module, X)) < 1e-5
    )


@pytest.mark.parametrize(
    ("shape", "dynamic", "inner", "function"),
    [
        ((2, 8, 1, 1), 0, nn.Conv2d(8, 3, 1), lambda conv, x: conv(x)),
        ((2, 8, 1), 0, nn.Conv1d(8, 3, 1), lambda conv, x: conv(x).exp()),
        ((2, 1, 8), 0, nn.Linear(8, 3), lambda linear, x: linear(x.flatten(1))),
        ((1, 2, 8), 1, nn.Linear(8, 3), lambda linear, x: linear(x.view(1, -1, 8).squeeze(0))),
        ((2, 8), 0, nn.Linear(8, 3), lambda linear, x: linear(x)[:, None]),
    ],
)
def test_axes_of_size_1(shape, dynamic, inner, function, tmp_path):
    module = Function(function, inner)
    expected = computed(module, X.reshape([len(X) if size == 2 else size for size in shape])).reshape(len(X), 3)
    assert row_error(served(saved(module, tmp_path / "m.onnx", shape, dynamic), tmp_path), expected) < 1e-5


class Result(NamedTuple):
    logits: torch.Tensor
    hidden: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (Result, "logits"),
        (lambda y, x: (x, y), -1),
        (lambda y, x: {"a": [x, y]}, "a.1"),
        (lambda y, _: (y.argmax(-1), y), None),
    ],
)
def test_an_output_is_chosen_by_name_or_index_or_as_the_only_one_of_floats(pack, output, tmp_path):
    module = Function(lambda linear, x: pack(linear(x), x.relu()))
    export(module, tmp_path / "m", d_in=8, output=output)
    assert row_error(answers(tmp_path), computed(module.inner, X)) < 1e-5


def test_a_refusal_lists_the_outputs(tmp_path):
    module = Function(lambda linear, x: {"logits": linear(x), "label": x.argmax(-1), "hidden": x.relu()})
    listed = "its outputs are 'logits', 'label' .not floats., 'hidden'; choose one with output= or --output"
    for output in (None, "label", "scores", 3):
        with pytest.raises(ValueError, match=listed):
            export(module, tmp_path / "m", d_in=8, output=output)
    with pytest.raises(ValueError, match="it has only one"):
        export(nn.Linear(8, 2), tmp_path / "m", d_in=8, output="logits")
    saved(module, tmp_path / "m.onnx", output_names=["logits", "label", "hidden"])
    program = torch.export.export(module, (torch.zeros(2, 8),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, tmp_path / "m.pt2")
    for file in (tmp_path / "m.onnx", tmp_path / "m.pt2"):
        with pytest.raises(ValueError, match=listed):
            served(file, tmp_path)
        assert row_error(served(file, tmp_path, output="logits"), computed(module.inner, X)) < 1e-5
    first = (tmp_path / "m/manifest.json").read_text()
    assert command("export", tmp_path / "m.pt2", "--out", tmp_path / "m", "--output", "2", "--force").returncode == 0
    assert (answers(tmp_path) == np.maximum(X, 0)).all()
    with LocalClient(tmp_path / "m") as client:
        assert client.describe("m")["fingerprint"] not in first


def test_a_file_of_two_inputs_is_told_how_to_join_them(tmp_path):
    torch.onnx.export(
        nn.CosineSimilarity(),
        (torch.ones(2, 8), torch.ones(2, 8)),
        tmp_path / "m.onnx",
        dynamo=False,
        input_names=["query", "document"],
    )
    with pytest.raises(ValueError, match=r"takes query and document.*join them"):
        served(tmp_path / "m.onnx", tmp_path)
