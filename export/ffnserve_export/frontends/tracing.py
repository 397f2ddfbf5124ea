"""Traces a user's module into ONNX, with symbolic sizes, so that no branch on a size is frozen unseen."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, cast

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ffnserve_server.engine.onnx.builder import OPSET

from ..errors import ExportError, UnfitError
from .onnx.stable_ops import TRANSLATIONS
from .probes import Interface, input_type

_SCRIPT_OPSET = 20  # PyTorch's exporter of TorchScript goes no further.
_MOST_ROWS = 1 << 27  # No batch has more.
# What PyTorch adds to a program by itself differs between its versions.
_BOOKKEEPING = re.compile(r"aten\.(_assert|sym_constrain|detach|alias|lift_fresh)")

# The source's own operations and weights, which identify it.
Facts = list[Tensor | str]


class _Float32Ends(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.dtype = module, input_type(module)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.module(x.to(self.dtype, copy=True))  # It may work in place.
        return y if y.dtype == torch.float32 else y.float()


def trace(module: nn.Module, interface: Interface) -> tuple[ir.Model, Facts]:
    ranges, tokens = {"batch": (2, _MOST_ROWS), "tokens": (2, _MOST_ROWS)}, 5
    if interface.length == interface.shortest or interface.axes == 2:
        tokens, _ = interface.length or 0, ranges.pop("tokens")
    elif interface.length:
        # PyTorch takes other paths for the shortest and the longest sequence. The verifier tries both.
        tokens = interface.shortest + 1
        ranges["tokens"] = tokens, max(interface.length - 1, tokens + 1)
    example = torch.zeros(*(3, tokens)[: interface.axes - 1], interface.d_in)
    with _quiet():
        try:
            if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
                return _trace_script(module, example, list(ranges))
            sizes = {axis: Dim(name, min=low, max=high) for axis, (name, (low, high)) in enumerate(ranges.items())}
            program = torch.export.export(_Float32Ends(module), (example,), dynamic_shapes=(sizes,))
            facts = _facts_of(program)
            exported = torch.onnx.export(
                program, opset_version=OPSET, custom_translation_table=TRANSLATIONS, optimize=False, verbose=False
            )
        except Exception as error:
            if "Constraints violated (tokens)" in str(error) and interface.length:
                raise UnfitError(
                    "what the module computes changes at some number of tokens; remove any branch on the length, "
                    "or pass seq_len to serve one length"
                ) from error
            if "Constraints violated" in str(error):
                raise UnfitError(
                    "what the module computes depends on the number of rows, so one request would change another's "
                    "answer; remove any branch on a size, and write x.shape[0] for len(x)"
                ) from error
            cause = "".join(str(error.__cause__ or error).strip().splitlines()[:1])
            raise ExportError(
                f"PyTorch cannot export the module to ONNX: {cause}; "
                "it must have no branch that depends on a tensor's values, and only operators that ONNX has"
            ) from error
    assert exported is not None
    return exported.model, facts


def _facts_of(program: ExportedProgram) -> Facts:
    """The operators as the module calls them, before PyTorch takes any apart."""
    signature, numbers, facts = program.graph_signature, dict[Any, int](), Facts()
    stored = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if _BOOKKEEPING.match(str(node.target)):
            numbers[node] = numbers.get(node.args[0], -1)
            continue
        numbers[node] = len(facts)
        if node.op != "placeholder":
            name = node.target.__name__ if callable(node.target) else node.op
            facts.append(f"{name}{torch.fx.map_arg((node.args, node.kwargs), lambda each: f'%{numbers[each]}')}")
        else:
            facts.append(cast(Tensor, stored[targets[node.name]]) if node.name in targets else "input")
    return facts


def _trace_script(module: nn.Module, example: Tensor, names: list[str]) -> tuple[ir.Model, Facts]:
    """Only PyTorch's older exporter takes TorchScript. It keeps a scripted branch, but freezes one in plain Python."""
    if not isinstance(module, torch.jit.ScriptModule):
        with warnings.catch_warnings(action="error", category=torch.jit.TracerWarning):  # type: ignore
            module = torch.jit.trace(module, example)
    file, axes = cast(Any, io.BytesIO()), {"x": dict(enumerate(names))}
    torch.onnx.export(
        module, (example,), file, dynamo=False, opset_version=_SCRIPT_OPSET, input_names=["x"], dynamic_axes=axes
    )
    code = re.sub(r"#.*|scope:.*|___torch_mangle_\d+\.", "", str(module.inlined_graph))
    constants = [
        each for each in cast(Any, module).code_with_constants[1].const_mapping.values() if isinstance(each, Tensor)
    ]
    return ir.from_proto(onnx.load_from_string(file.getvalue())), [code, *module.state_dict().values(), *constants]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals. Verification decides whether the graph is right."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
