"""Two stages without weights that work on a hidden layer, so that on CUDA it never leaves the device."""

from collections.abc import Sequence

import onnx.parser

from ffnserve_ir.folder.manifest import SHAPE_NODE, Stage
from ffnserve_ir.weight_formats import FP32, WeightFormat

from .folder import Folder
from .frontends.tracing import OPSET

# Sets the values at `places`, which count through all the rows.
_EDIT = """
edit ({type}[tokens, d_hidden] x, int64[edits] places, float[edits] values) => ({type}[tokens, d_hidden] y)
<int64[1] line = {{-1}}> {{
    wide = Cast <to = 1> (x)
    flat = Reshape(wide, line)
    changed = ScatterElements(flat, places, values)
    shape = Shape(x)
    rows = Reshape(changed, shape)
    y = Cast <to = {number}> (rows)
}}"""
# For each of `chosen`, a neuron's index and its value. Where `chosen` is -1, the neuron of that rank by size.
_READ = """
read ({type}[tokens, d_hidden] x, int64[tokens, count] chosen) => (float[tokens, count, 2] y)
<int64[1] last = {{2}}, int64 zero = {{0}}> {{
    wide = Cast <to = 1> (x)
    sizes = Abs(wide)
    count = Shape <start = 1> (chosen)
    largest, ranked = TopK(sizes, count)
    by_rank = Less(chosen, zero)
    indices = Where(by_rank, ranked, chosen)
    values = GatherElements <axis = 1> (wide, indices)
    numbers = Cast <to = 1> (indices)
    left = Unsqueeze(numbers, last)
    right = Unsqueeze(values, last)
    y = Concat <axis = 2> (left, right)
}}"""


def store_neuron_stages(
    folder: Folder, precision: WeightFormat, keys: Sequence[str] = ("edit", "read")
) -> dict[str, Stage]:
    number = onnx.helper.np_dtype_to_tensor_dtype((precision if precision.is_half else FP32).dtype)
    name = onnx.TensorProto.DataType.Name(number).lower()
    texts = {"edit": _EDIT, "read": _READ}
    return {key: _store(folder, texts[key].format(type=name, number=number)) for key in keys}


def _store(folder: Folder, text: str) -> Stage:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {OPSET}]>{text}')
    for node in model.graph.node:
        node.name = SHAPE_NODE * (node.op_type == "Shape") + node.output[0]
    return Stage(graph=folder.add(".onnx", lambda path: path.write_bytes(model.SerializeToString())))
