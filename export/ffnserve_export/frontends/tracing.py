"""Traces a stage into an ONNX graph that has no weights in it."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import fold_constants_ir

from ffnserve_ir.folder import manifest

from ..errors import ExportError
from ..stages import Plan, Stage
from ..storing import Traced
from ..tails import TRANSLATIONS

# From 23, GELU and RMSNorm are single nodes with CUDA kernels in every precision.
OPSET = 23
# The operand with which each operator does nothing.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_NEARLY = 1e-4


class Tracer:
    """A trace takes seconds, so layers of the same shape share one."""

    def __init__(self) -> None:
        self._templates: dict[str, tuple[bytes, list[str]]] = {}

    def trace(self, stage: Stage, plan: Plan) -> Traced:
        state = _state(stage)
        key = repr((stage, stage.method, [(name, tensor.shape, tensor.dtype) for name, tensor in state.items()]))
        if key not in self._templates:
            model = _trace(stage, plan)
            self._templates[key] = model.SerializeToString(), [each.name for each in model.graph.input]
        graph, inputs = self._templates[key]
        return Traced(graph, {name: state[name].detach().contiguous().clone() for name in inputs if name in state})


def _state(stage: Stage) -> dict[str, torch.Tensor]:
    """The weights, by their names in the owner. Integer buffers hold shapes and indices, and stay in the graph."""
    owner = stage.owner
    tensors = [*owner.named_parameters(remove_duplicate=False), *owner.named_buffers(remove_duplicate=False)]
    return {
        f"{name}." if name in ("x", "y", *stage.inputs) else name: tensor
        for name, tensor in tensors
        if tensor.is_floating_point() or tensor.dtype == torch.uint8
    }


def _trace(stage: Stage, plan: Plan) -> onnx.ModelProto:
    """The stage's graph, with its weights as inputs: the optimiser cannot fold what it cannot see."""
    if plan.max_length is None:
        lead, axes = [5], {0: "tokens"}
    elif plan.min_length == plan.max_length:
        lead, axes = [2, plan.max_length], {0: "sequences"}
    else:
        lead, axes = [2, min(plan.max_length, 5)], {0: "sequences", 1: "tokens"}
    examples = [
        torch.ones(lead, dtype=torch.bool) if name == "mask" else torch.zeros(*lead, width, dtype=stage.dtype)
        for name, width in stage.inputs.items()
    ]
    try:
        with quiet():
            program = torch.onnx.export(
                stage.eval(),
                tuple(examples),
                input_names=list(stage.inputs),
                output_names=["y"],
                dynamic_shapes=((axes,) * len(examples),),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            graph, state = program.model.graph, _state(stage)
            for traced_name in list(graph.initializers):
                name = traced_name.removeprefix("owner.")
                name = f"{name}." if f"{name}." in state else name
                if name in state and graph.initializers[traced_name].uses():
                    value = graph.initializers.pop(traced_name)
                    value.name, value.const_value = name, None
                    graph.inputs.append(value)
            with _small_steps_kept(program.model):
                program.optimize()
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ExportError(
            f"PyTorch cannot export the module to ONNX: {cause}; "
            "it must have no branch that depends on a tensor's values, and only operators that ONNX has"
        ) from error
    # Metadata holds stack traces, with the exporting machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    mark_shape_nodes(program.model.graph)
    return ir.to_proto(program.model)


@contextmanager
def _small_steps_kept(model: ir.Model) -> Iterator[None]:
    """The optimiser takes adding 1e-8, or multiplying by 1.000001, for doing nothing. This hides such nodes from it."""
    folded = model.clone()  # Only folding shows which operands are constant.
    fold_constants_ir(folded)
    small = {node.name for node in ir.traversal.RecursiveGraphIterator(folded.graph) if _is_small_step(node)}
    hidden = [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if node.name in small]
    for node in hidden:
        node.op_type = f"Hidden{node.op_type}"
    yield
    for node in hidden:
        node.op_type = node.op_type.removeprefix("Hidden")


def _is_small_step(node: ir.Node) -> bool:
    if node.op_type not in _NEUTRAL:
        return False
    constants = [ir.convenience.get_const_tensor(value) for value in node.inputs if value is not None]
    numbers = [tensor.numpy().item() for tensor in constants if tensor is not None and tensor.size == 1]
    return any(0 < abs(number - _NEUTRAL[node.op_type]) < _NEARLY for number in numbers)


def mark_shape_nodes(graph: ir.Graph) -> None:
    """Only here are types known, so the server's check of CUDA placement goes by these names."""
    shapes = {value for value in graph.initializers.values() if value.dtype == ir.DataType.INT64}
    for node in graph:
        reads_shapes = all(value in shapes for value in node.inputs if value is not None)
        gives_integers = all(value.dtype in (ir.DataType.INT64, None) for value in node.outputs)
        if node.op_type in ("Shape", "Size") or (reads_shapes and gives_integers):
            shapes.update(node.outputs)
            node.name = f"{manifest.SHAPE_NODE}{node.name}"


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns of its own internals. Verification decides whether the graph is right."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
