"""ONNX files, .pt2 files, exported programs and TorchScript."""

import io
import json
import pickle
import warnings
import zipfile

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ffnserve_export import export
from ffnserve_export.frontends.program_file import ProgramFile
from ffnserve_export.sources import open_source
from ffnserve_ir.folder.manifest import read_manifest
from tests.support import Function, command, computed, hosted, randomised, row_error, rows

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
ANY = torch.export.Dim.AUTO


def head():
    return randomised(nn.Sequential(nn.Linear(8, 20), nn.LayerNorm(20), nn.ELU(), nn.Linear(20, 3), nn.Sigmoid()))


def mixer():
    return randomised(Function(lambda inner, x: inner(x.transpose(1, 2)).transpose(1, 2), nn.Linear(5, 5)))


def scorer():
    return randomised(Function(lambda inner, x: inner(x).squeeze(-1), nn.Linear(8, 1)))


def as_onnx(module, path, *shape, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.randn(shape),), path, verbose=False, **{"dynamo": False} | options)
    return path


def as_pt2(module, path, *shape, axes=None):
    torch.export.save(torch.export.export(module, (torch.randn(shape),), dynamic_shapes=axes and (axes,)), path)
    return path


def exported(path):
    return open_source(str(path)).export(path.with_name("m"), None, "fp32")


def assert_serves(folder, module, x):
    with hosted(folder) as server:
        y = server.transform("m", x)
    assert row_error(y, computed(module, x).reshape(y.shape)) < 1e-5


@pytest.mark.parametrize(
    ("build", "shape", "options"),
    [
        (head, (1, 8), {"dynamo": True}),  # Its weights are then in a file of their own.
        (head, (8,), {"opset_version": 11}),
        (head, (2, 5, 8), {"input_names": ["y"], "output_names": ["x"], "keep_initializers_as_inputs": True}),
        (head, (2, 5, 8), {"input_names": ["a"], "dynamic_axes": {"a": [0, 1, 2]}}),
        (scorer, (4, 8), {}),
        (mixer, (1, 5, 8), {}),
    ],
)
def test_an_onnx_file_serves_at_any_batch_size(tmp_path, build, shape, options):
    module = build()
    manifest = exported(as_onnx(module, tmp_path / "a.onnx", *shape, **options))
    assert (manifest.layers[0].d_in, manifest.max_length) == (8, 5 if build is mixer else None)
    assert manifest.measured_error.against.startswith("onnxruntime")
    assert_serves(tmp_path / "m", module, rows(3, 5, 8))


@pytest.mark.parametrize(("build", "shape", "axes"), [(head, (1, 8), None), (mixer, (2, 5, 8), {0: ANY})])
def test_a_pt2_file_serves(tmp_path, build, shape, axes):
    module = build()
    assert exported(as_pt2(module, tmp_path / "a.pt2", *shape, axes=axes)).measured_error.against == "PyTorch"
    assert_serves(tmp_path / "m", module, rows(3, 5, 8))


@pytest.mark.filterwarnings("ignore:No complete tensor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pt2_file_computes_what_torch_loads_from_it(tmp_path, dtype):
    class Varied(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.order = nn.Linear(8, 6), nn.BatchNorm1d(6), torch.tensor([2, 0, 1])
            self.turned = nn.Buffer(torch.randn(3, 2).T, persistent=False)

        def forward(self, x):
            left, right = self.norm(self.linear(x)).chunk(2, -1)
            with torch.no_grad():
                shift = self.turned[1] * 2
            y = nn.functional.gelu(left, approximate="tanh") * right.clamp(max=float("inf"))[:, self.order] + shift
            y = torch.cat([y.float(), y.topk(2).values.float(), torch.ones(x.size(0), 1, device=x.device)], 1)
            return 1 - y.contiguous().view(x.shape[0] * 2, -1).reshape(x.shape[0], -1)

    module, x = randomised(Varied()).to(dtype), rows(7, 8)
    torch.export.save(
        torch.export.export(module, (torch.randn(3, 8, dtype=dtype),), dynamic_shapes=({0: ANY},)), tmp_path / "a.pt2"
    )
    assert np.array_equal(computed(ProgramFile(tmp_path / "a.pt2"), x), computed(module.float(), x))


@pytest.mark.parametrize(
    ("build", "convert"),
    [
        (head, torch.jit.script),
        (scorer, lambda module: torch.jit.trace(module, torch.randn(2, 8))),
        (scorer, lambda module: torch.export.export(module, (), {"x": torch.randn(2, 8)})),
    ],
)
def test_torchscript_and_exported_programs_need_no_width(tmp_path, build, convert):
    module = build()
    layer = read_manifest(export(convert(module), tmp_path / "m")).layers[0]
    assert (layer.d_in, layer.d_out) == (8, 3 if build is head else 1)
    assert_serves(tmp_path / "m", module, rows(9, 8))


@pytest.mark.parametrize(
    ("function", "shape", "phrase"),
    [
        (lambda inner, x: inner(x) - x.mean(0), (4, 8), "mixes positions"),
        (lambda inner, x: inner(x.view(4, 8)), (4, 8), "dynamic first axis"),
        (lambda inner, x: (inner(x), x * 2), (4, 8), "choose one with output= or --output"),
        (lambda inner, x: inner(x), (1, 2, 3, 8), "4 axes"),
    ],
)
@pytest.mark.parametrize(("save", "name"), [(as_onnx, "a.onnx"), (as_pt2, "a.pt2")])
def test_a_file_that_cannot_be_served_says_why(tmp_path, save, name, function, shape, phrase):
    path = save(Function(function).eval(), tmp_path / name, *shape)
    with pytest.raises(ValueError, match=f"cannot export {name}: .*({phrase})"):
        exported(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"cut off|damaged"):
        exported(path)


@pytest.mark.parametrize("location", ["../weights", "{outside}", "link", "missing"])
def test_an_onnx_file_names_no_weights_outside_its_folder(tmp_path, location):
    model, folder = onnx.load(as_onnx(head(), tmp_path / "a.onnx", 1, 8)), tmp_path / "inner"
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path / "weights")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=tmp_path / "weights")
    (folder / "a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="is missing" if location == "missing" else "outside its folder"):
        exported(folder / "a.onnx")


def with_external_matrix(place, location, length=None):
    """A model of x @ W, where W is the 8 by 8 matrix from byte 4 of `location`."""
    make, opsets = onnx.helper, [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("own", 1)]
    matrix = onnx.TensorProto(name="W", data_type=1, dims=[8, 8], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": 4, **({"length": length} if length else {})}.items():
        matrix.external_data.add(key=key, value=str(value))
    x, y, w = (make.make_tensor_value_info(name, 1, [None, 8]) for name in "xyW")
    constant, product = make.make_node("Constant", [], ["W"], value=matrix), make.make_node("MatMul", ["x", "V"], ["y"])
    body, call, defaults = [constant, make.make_node("Identity", ["W"], ["V"])], {}, []
    if "attribute" in place:
        constant = make.make_node("Constant", [], ["V"])
        constant.attribute.add(name="value", ref_attr_name="matrix", type=onnx.AttributeProto.TENSOR)
        body, defaults = [constant], [make.make_attribute("matrix", matrix)]
        call = {"matrix": matrix} if place == "attribute" else {}
    elif place == "branch":
        branch = make.make_graph([constant], "branch", [], [w])
        always = make.make_node("Constant", [], ["always"], value=onnx.numpy_helper.from_array(np.array(True)))
        body = [always, make.make_node("If", ["always"], ["V"], then_branch=branch, else_branch=branch)]
    function = make.make_function("own", "F", ["x"], ["y"], [*body, product], opsets[:1], attribute_protos=defaults)
    graph = make.make_graph([make.make_node("F", ["x"], ["y"], domain="own", **call)], "graph", [x], [y])
    return make.make_model(graph, opset_imports=opsets, functions=[function], ir_version=9).SerializeToString()


@pytest.mark.parametrize("place", ["constant", "attribute", "default attribute", "branch"])
def test_external_data_in_a_function_comes_from_the_models_folder(tmp_path, monkeypatch, place):
    for seed, folder in enumerate([tmp_path / "model", tmp_path]):
        folder.mkdir(exist_ok=True)
        (folder / "weights").write_bytes(b"head" + rows(8, 8, seed=seed).tobytes() + b"tail")
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "model/a.onnx"
    path.write_bytes(with_external_matrix(place, "weights"))
    exported(path)
    assert_serves(tmp_path / "model/m", lambda x: x @ torch.tensor(rows(8, 8)), rows(3, 8))
    for location, length, phrase in [("../weights", None, "outside its folder"), ("weights", 8, "wrong size")]:
        path.write_bytes(with_external_matrix(place, location, length))
        with pytest.raises(ValueError, match=phrase):
            open_source(str(path)).export(tmp_path / "refused", None, "fp32")


def test_external_data_of_a_sparse_tensor_is_never_read_from_the_working_folder(tmp_path, monkeypatch):
    model = onnx.load_from_string(with_external_matrix("constant", "weights"))
    constant = model.functions[0].node[0]
    values, indices = constant.attribute[0].t, onnx.numpy_helper.from_array(np.arange(64))
    values.dims[:] = [64]
    sparse = onnx.helper.make_attribute("sparse_value", onnx.helper.make_sparse_tensor(values, indices, [8, 8]))
    constant.attribute[0].CopyFrom(sparse)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/a.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "weights").write_bytes(bytes(260))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is missing"):
        exported(tmp_path / "model/a.onnx")


def test_nothing_in_a_pt2_file_is_unpickled_or_evaluated(tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    original = as_pt2(head(), io.BytesIO(), 2, 8, axes={0: ANY})
    text = json.dumps(f"open({str(tmp_path / 'ran')!r}, 'w')").encode()

    def changed(old, new):
        with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "a.pt2", "w") as target:
            assert any(old in source.read(name) for name in source.namelist())
            for name in source.namelist():
                content = pickle.dumps(Code()) if name.endswith(".pt") else source.read(name).replace(old, new)
                target.writestr(name, content)
        return computed(ProgramFile(tmp_path / "a.pt2"), rows(3, 8))

    assert np.array_equal(
        changed(b'"guards_code": []', b'"guards_code": [%s]' % text),
        changed(b'"expr_str": ', b'"expr_str": %s, "was": ' % text),
    )
    with pytest.raises(ValueError, match="pickled"):
        changed(b'"use_pickle": false', b'"use_pickle": true')
    for target in (b"torch.os.getcwd", b"torch.ops.aten.from_file.default", b"torch.ops.aten.__class__.mro"):
        with pytest.raises(ValueError, match="it calls"):
            changed(b"torch.ops.aten.elu.default", target)
    assert not (tmp_path / "ran").exists()


def test_a_file_exports_with_one_command_and_a_failure_is_one_line(tmp_path):
    done = command("export", as_onnx(head(), tmp_path / "a.onnx", 1, 8), "--out", tmp_path / "m")
    assert "the stored answers came from onnxruntime" in done.stdout
    failed = command(
        "export",
        as_pt2(Function(lambda _, x: torch.lgamma(x * x + 1)), tmp_path / "b.pt2", 2, 8),
        "--out",
        tmp_path / "n",
    )
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "cannot export b.pt2" in failed.stderr


def test_a_torchscript_file_is_not_opened_and_the_message_says_what_to_do(tmp_path):
    (tmp_path / "head.pt").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"torch\.jit\.load"):
        open_source(str(tmp_path / "head.pt"))
