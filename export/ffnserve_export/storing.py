"""Writes a traced graph and its weights. A matrix is stored in the narrowest form that loses nothing."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from ffnserve_ir.folder.files import name_for
from ffnserve_ir.folder.manifest import Stage
from ffnserve_ir.weight_formats import FORMATS, FP32, QUANTISED, WeightFormat

from .folder import Folder
from .quantised import quantised_tensors
from .tails import with_exact_tails

TORCH_TYPES: dict[str, torch.dtype] = {name: getattr(torch, row.dtype.name) for name, row in FORMATS.items()}
_ONNX_TYPES = {"F16": onnx.TensorProto.FLOAT16, "BF16": onnx.TensorProto.BFLOAT16}


class Traced(NamedTuple):
    """A graph that takes its weights as inputs, and those weights."""

    graph: bytes
    tensors: dict[str, Tensor]

    def narrowed(self) -> "Traced":
        return Traced(self.graph, {name: _narrowest(tensor) for name, tensor in self.tensors.items()})

    def as_quantised(self, owner: nn.Module) -> "Traced":
        """Weights that came from a quantised checkpoint are stored as they came. The server widens them for a graph."""
        model, tensors = onnx.load_from_string(self.graph), dict(self.tensors)
        for name, linear in owner.named_children():
            if (key := f"{name}.weight") in tensors and (stored := quantised_tensors(linear)):
                model.graph.input.remove(next(each for each in model.graph.input if each.name == key))
                tensor = model.graph.initializer.add(
                    name=key, data_type=onnx.TensorProto.FLOAT, dims=tensors.pop(key).shape
                )
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="widened")
                tensors |= {f"{name}.{kind}": part for kind, part in stored.items()}
        return Traced(model.SerializeToString(), tensors)

    def store(self, folder: Folder) -> Stage:
        weights, header = None, b""
        if self.tensors:
            weights = folder.add(".safetensors", lambda path: safetensors.torch.save_file(self.tensors, path))
            with (folder.path / weights).open("rb") as file:
                header = file.read(int.from_bytes(file.read(8), "little"))
        return store_graph(_pointed_at(self.graph, weights, header), folder, weights)

    def name(self) -> str:
        """A name for the graph as it was traced. It covers the weights too, since the graph names their file."""
        if not self.tensors:
            return name_for(_pointed_at(self.graph, None, b""), ".onnx")
        content = safetensors.torch.save(self.tensors)
        header = content[8 : 8 + int.from_bytes(content[:8], "little")]
        return name_for(_pointed_at(self.graph, name_for(content, ".safetensors"), header), ".onnx")


def store_graph(graph: bytes, folder: Folder, weights: str | None = None) -> Stage:
    for_all, for_cpu = (folder.add_bytes(".onnx", with_exact_tails(graph, for_cpu)) for for_cpu in (False, True))
    return Stage(graph=for_all, weights=weights, cpu_graph=None if for_cpu == for_all else for_cpu)


def widest_format(stages: Iterable[Traced], precision: WeightFormat) -> WeightFormat:
    """How the matrices of these stages are stored. At a lower precision, the ones that were rounded are what counts."""
    if precision is not FP32:
        return precision
    found = []
    for name, tensor in (item for stage in stages for item in stage.tensors.items() if item[1].ndim > 1):
        if (kind := name.rpartition(".")[2]) in QUANTISED:
            found.append(QUANTISED[kind])
        elif kind not in ("scales", "zeros"):
            found += [row for row in FORMATS.values() if TORCH_TYPES[row.name] == tensor.dtype and not row.group]
    return max(found, key=lambda row: row.bits, default=FP32)


def widen_weight(graph: onnx.GraphProto, name: str) -> None:
    """Makes the graph read this weight through a cast to fp32. The weight keeps the name that it has in its file."""
    _rename_uses(graph, name, f"{name}/fp32")
    graph.node.insert(0, onnx.helper.make_node("Cast", [name], [f"{name}/fp32"], to=onnx.TensorProto.FLOAT))


def _rename_uses(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):  # The branches of an If may use the weight too.
                _rename_uses(attribute.g, old, new)


def _narrowest(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32 and tensor.ndim > 1:
        for dtype in (torch.bfloat16, torch.float16):
            if (narrow := tensor.to(dtype)).float().equal(tensor):
                return narrow
    return tensor


def _pointed_at(serialised: bytes, weights: str | None, header: bytes) -> bytes:
    """Turns each weight from an input into a reference to its bytes in a safetensors file with this header."""
    model = onnx.load_from_string(serialised)
    graph = model.graph
    entries: dict[str, Any] = json.loads(header or b"{}")
    for graph_input in [graph_input for graph_input in graph.input if graph_input.name in entries]:
        name, used_type = graph_input.name, graph_input.type.tensor_type.elem_type
        entry = entries[name]
        stored_type = _ONNX_TYPES.get(entry["dtype"], used_type)
        if stored_type != used_type:  # onnxruntime does this cast once, at load.
            widen_weight(graph, name)
        tensor = graph.initializer.add(
            name=name, data_type=stored_type, dims=entry["shape"], data_location=onnx.TensorProto.EXTERNAL
        )
        start, stop = entry["data_offsets"]
        for key, value in (("location", weights), ("offset", 8 + len(header) + start), ("length", stop - start)):
            tensor.external_data.add(key=key, value=str(value))
        graph.input.remove(graph_input)
    return bytes(model.SerializeToString())
