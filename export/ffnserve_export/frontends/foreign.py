"""Adds a user's module or file to a graph: lifted if every operation in it is known, and else as one opaque node.

Probes find what it takes. Its operations must then prove that no rows mix, and that nothing depends on their number.
"""

from torch import nn

from ffnserve_ir.graph import Hidden
from ffnserve_ir.operations import Constant, Elementwise, Linear, Norm
from ffnserve_models import MixtureOfExperts

from ..errors import ExportError
from .converter import ConvertedLayer, Converter, Judge, Options
from .onnx.files import OnnxFile
from .onnx.lifting import Lifter
from .onnx.opaque import add_opaque
from .onnx.row_proof import prove_rows_apart
from .onnx.sequence_lifting import SequenceLifter
from .onnx.survey import Survey
from .probes import Interface, OnRows, position_wise


def convert_foreign(module: nn.Module, interface: Interface, options: Options) -> ConvertedLayer:
    converter, on_rows = Converter(interface.d_in, options), OnRows(module, interface)
    y, hidden = _add(converter, module, interface, "x")
    name = module.judge if isinstance(module, OnnxFile) else "PyTorch"
    if interface.length:
        lengths = interface.shortest, interface.length
        return ConvertedLayer(converter.finish(y), converter, Judge({"block": on_rows}, name), lengths)
    return ConvertedLayer(
        converter.finish(y, ("x", y), hidden), converter, Judge({"block": on_rows, "mlp": on_rows}, name)
    )


def add_position_wise(converter: Converter, module: nn.Module, x: str) -> tuple[str, list[Hidden]]:
    """Its result, and its hidden layer if it has exactly one."""
    return _add(converter, module, position_wise(module, converter.width(x)), x)


def _add(converter: Converter, module: nn.Module, interface: Interface, x: str) -> tuple[str, list[Hidden]]:
    if any(isinstance(child, MixtureOfExperts) for child in module.modules()):
        raise ExportError(
            "a MixtureOfExperts cannot be traced; export it unaltered, alone or in a Block, with no length"
        )
    if isinstance(module, OnnxFile):
        model = module.read()
    else:
        from .tracing import trace  # PyTorch's exporter takes seconds to import, and our own blocks do not need it.

        model, facts = trace(module, interface)
        converter.note(*facts)
    survey, before = Survey(model, interface, f"{len(converter.nodes)}/"), set(converter.nodes)
    y = None
    if interface.length and converter.options.lifts:  # What is lifted from one sequence cannot mix it with another.
        survey.run_one_sequence()
        y = SequenceLifter(converter, survey).lift(x)
    if y is None:
        survey.run_batches()
        prove_rows_apart(survey)
        lifts = converter.options.lifts and not interface.length
        y = (lifts and Lifter(converter, survey).lift(x)) or add_opaque(converter, survey, x)
    converter.traced |= set(converter.nodes) - before
    return y, _hidden_layer(converter, x, y)


def _hidden_layer(converter: Converter, x: str, y: str) -> list[Hidden]:
    """The input of the only linear layer that follows another."""
    graph, depths = converter.finish(y), {x: 0}
    nodes = graph.ancestors([y], [x])
    for name, op, inputs in nodes:
        depths[name] = max((depths[each] for each in inputs), default=0) + isinstance(op, Linear)
    later = [(op.weight, inputs[0]) for name, op, inputs in nodes if isinstance(op, Linear) and depths[name] > 1]
    if len(later) != 1 or graph.mixes_tokens:
        return []
    down, value = later[0]
    feeders = {name: op.weight for name, op, _ in graph.ancestors([value], [x]) if isinstance(op, Linear)}
    between = graph.ancestors([value], [x, *feeders])
    keeps_channels = all(isinstance(node.op, Elementwise | Constant | Norm) for node in between)
    if (
        len(feeders) > 2
        or not keeps_channels
        or {converter.width(name) for name in feeders} != {converter.width(value)}
    ):
        return [Hidden(value)]
    # A gate goes through an activation, and its values go straight into the product.
    gates = {name for _, op, inputs in between for name in inputs if op != Elementwise("mul")}
    up, *gate = (feeders[name] for name in sorted(feeders, key=gates.__contains__))
    return [Hidden(value, up, next(iter(gate), None), down)]
