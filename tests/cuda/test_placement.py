"""Where the real CUDA provider places the nodes of each kind of layer."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from torch import nn

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir import operations as ops
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.graph import GraphBuilder
from ffnserve_ir.rewrites import variants
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts, Routing
from ffnserve_models.blocks.feed_forward import ACTIVATIONS, GATED
from ffnserve_models.readers.sources.files import Files
from ffnserve_server.engine.cpu import Cpu
from ffnserve_server.engine.cuda.edges import TARGET
from ffnserve_server.engine.onnx.backend import OnnxBackend
from ffnserve_server.engine.onnx.lowering import standard_model
from tests.cuda.scenarios import refuse_a_stray_node, run_every_part, run_gradients, run_graphs, run_mixtures
from tests.kernels.test_graphs import LENGTH, random_graph
from tests.support import ROOT, Function, randomised, rows

pytestmark = pytest.mark.stand_in


def test_a_node_that_would_fall_back_to_the_cpu_is_refused(play, tmp_path):
    module = Function(lambda linear, x: nn.functional.softsign(linear(x)).asinh())
    play(refuse_a_stray_node, export(module, tmp_path / "m", d_in=8))


@pytest.mark.parametrize("precision", FORMATS)
def test_every_block_in_every_precision_is_placed_on_cuda(play, lowered, tmp_path, precision):
    blocks = [
        Block(FeedForward(8, 32, "geglu_tanh"), "layer", "sandwich", layer_scale=1).bfloat16(),  # It is stored so.
        randomised(GMLP(8, 16, 6, gate="additive", causal=True, toeplitz=True, attention_dim=4)),
        randomised(GMLP(8, 16, 6, fixed_length=True)),
    ]
    folders = [
        export(block, tmp_path / str(number), d_in=8, precision=precision) for number, block in enumerate(blocks)
    ]
    folders += lowered(precision).iterdir()
    assert f"placed {len(folders)}" in play(run_every_part, *folders)


@pytest.mark.parametrize("precision", FORMATS)
def test_every_activation_in_every_precision_is_placed_on_cuda(play, tmp_path, precision):
    folders = [
        export(FeedForward(8, 32, name), tmp_path / name, precision=precision) for name in (*ACTIVATIONS, *GATED)
    ]
    assert f"placed {len(folders)}" in play(run_every_part, *folders)


def test_classifiers_are_placed_on_cuda(play, classifiers):
    assert "placed 2" in play(run_every_part, classifiers[0] / "topic", classifiers[0] / "scratch")


def every_function(precision):
    """Each is given a product's result in every place, and then a number, a vector and a column in some."""
    builder, tensors = GraphBuilder(8), {"matrix.weight": rows(8, 8), "column.weight": rows(1, 8), "vector": rows(8)}
    x, column = (builder.add(ops.Linear(*each, precision), "x") for each in (("matrix", 8), ("column", 1)))
    others, results = [x, 0.5, builder.add(ops.Constant(tensor="vector", width=8)), column], []
    for name, row in ops.FUNCTIONS.items():
        arguments = row.arguments
        for other in others if arguments > 1 else [x]:
            results += [builder.apply(name, *(pair * 2)[:arguments]) for pair in ((x, other), (other, x))]
    return builder.finish(builder.add(ops.Concat(), *results)), tensors


def in_precision(graph, precision):
    def lowered(op):
        return replace(op, precision=precision) if isinstance(op, ops.Linear | ops.Spatial) else op

    return replace(graph, nodes=tuple(node._replace(op=lowered(node.op)) for node in graph.nodes))


def test_every_operation_is_placed_on_cuda_in_any_graph(play, tmp_path):
    precisions = [name for name, row in FORMATS.items() if not row.is_quantised]
    graphs = list(map(every_function, precisions))
    for seed in range(45):
        graph, tensors, _ = random_graph(np.random.default_rng(seed), mixes_tokens=seed % 2)
        graphs.append((in_precision(graph, precisions[seed % 3]), tensors))
    missing = set(ops.OPERATIONS.values()) - {type(node.op) for graph, _ in graphs for node in graph.nodes}
    # Other tests have these.
    of_mixtures, of_classifiers = {ops.Route, ops.Dispatch, ops.Combine, ops.Spread}, {ops.Pool, ops.Positions}
    assert missing == {*of_mixtures, *of_classifiers, ops.Edit, ops.Read, ops.Opaque}
    (tmp_path / "graphs").write_bytes(pickle.dumps(graphs))
    assert f"placed {len(graphs)}" in play(run_graphs, tmp_path / "graphs", LENGTH)


def test_gradients_are_placed_on_cuda(play, tmp_path):
    mixer = MixtureOfExperts(8, 8, 4, 2, "gelu", routing=Routing("sparse_mixer", renormalise=False, jitter=0.1))
    folders = [ROOT / "tests/export" / name for name in ("format_3/mixture", "format_3/int4", "format_2/half")]
    folders.append(export(mixer, tmp_path / "m", precision="bf16"))
    assert play(run_gradients, *folders).count("placed") == 2 * len(folders)


def test_folders_of_every_format_are_placed_on_cuda(play):
    folders = [path.parent for path in sorted(ROOT.glob("tests/export/format_*/*/manifest.json"))]
    assert len(folders) > 10
    assert f"placed {len(folders)}" in play(run_every_part, *folders)


@pytest.mark.parametrize("precision", FORMATS)
def test_mixtures_run_to_the_end_in_sessions_that_do_not_grow_with_their_experts(play, tmp_path, precision):
    rules = {
        "fp32": {"routing": Routing("sigmoid", choice_bias=True, groups=2, group_best=2), "d_shared": 8},
        "fp16": {"routing": Routing("sparse_mixer", renormalise=False, jitter=0.1), "activation": "gelu"},
        "bf16": {"bias": True, "clamp": (1.7, 7.0)},
        "int8": {"routing": Routing("sigmoid", weigh_inputs=True), "bias": True},
        "int4": {"routing": Routing(groups=2), "d_shared": 8, "shared_gate": True},
    }
    # Above 32 experts, Split and Concat pass their addresses through pinned memory.
    folders = [
        export(MixtureOfExperts(8, 8, count, 2, **rules[precision]), tmp_path / str(count), precision=precision)
        for count in ((4, 34) if precision == "fp32" else (4,))
    ]
    assert f"placed {len(folders)}" in play(run_mixtures, *folders)


def models_for_cuda(folder):
    (layer,), models = read_manifest(folder).layers, []

    class Host(Cpu):
        def chain(self, stages, gives_indices):
            return None

    backend = OnnxBackend(Host(1), TARGET, lambda given: models.extend(given) or given)
    backend.compile(list(variants(layer.graph).values()), layer.tensors(folder), is_sequence=False)
    return [model.proto for model in models]


def test_a_mixture_undoes_its_sort_with_a_gather(tmp_path):
    """ScatterND has one thread copy each whole row."""
    models = models_for_cuda(export(MixtureOfExperts(8, 8, 4, 2), tmp_path / "m"))
    operators = {node.op_type for model in models for node in model.graph.node}
    assert "Gather" in operators
    assert "ScatterND" not in operators


@pytest.mark.parametrize("operation", [ops.TopK(2), ops.Read()], ids=["top_k", "read"])
def test_no_overflow_reaches_the_kernel_that_ranks(operation):
    """An index from it could lie outside the row, and to read or write there would end every model on the card."""
    builder = GraphBuilder(4)
    model = standard_model(builder.finish(builder.add(operation, "x")), Tensors({}), is_sequence=False).proto
    (ranking,) = [node for node in model.graph.node if node.op_type == "TopK"]
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=ranking.input[0]))
    feeds = {"x": np.array([[np.nan, -np.inf, 1, -2]], "f4"), "chosen": np.full((1, 2), -1)}
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert np.isfinite(session.run(None, {each.name: feeds[each.name] for each in model.graph.input})).all()


def test_sparse_coders_are_placed_on_cuda(play, tmp_path):
    names = ("layer-norm", "rescaled", "layers.1.mlp")
    for name in names:
        export_checkpoint(Files(str(ROOT / "tests/export/sparse_coders"), name), tmp_path / name)
    assert "placed 3" in play(run_every_part, *tmp_path.iterdir())
