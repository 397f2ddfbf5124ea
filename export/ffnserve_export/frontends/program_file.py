"""Reads and runs the .pt2 files of torch.export.save.

torch.export.load unpickles parts of such a file, and evaluates others as Python. This reads only its JSON and its raw
tensors, and calls only PyTorch's own operators and plain arithmetic on sizes.
"""

import json
import operator
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ExportError
from .calling import Declared

Json = dict[str, Any]

_SCHEMA = 8
# The file's numbers for types and for memory formats.
_TYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    12: torch.bool,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    f"_operator.{name}": getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
} | {"torch.sym_float": torch.sym_float, "torch.sym_max": torch.sym_max, "torch.sym_min": torch.sym_min}
_WITHOUT_GRADIENTS = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_SCALAR_TYPES = "scalar types"  # Among a run's values, this has the type that each number stands for.
_ADVICE = "if you trust the file, load it with torch.export.load and give that to ffnserve_export.export"


class ProgramFile(Declared):
    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            with zipfile.ZipFile(path) as archive:
                self._load(archive)
        except (zipfile.BadZipFile, KeyError, IndexError, TypeError, RuntimeError, json.JSONDecodeError) as error:
            raise ExportError(
                f"it is damaged, or is not a file of torch.export.save from PyTorch 2.9 or later ({error}); {_ADVICE}"
            ) from error

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        values = {name: getattr(self, f"weight_{number}") for number, name in enumerate(self._weight_names)}
        values |= zip(self._inputs, (x, mask), strict=False)
        return _nested(self._out_spec, iter(_run(self._graph, values | {_SCALAR_TYPES: self._types})))

    def _load(self, archive: zipfile.ZipFile) -> None:
        root = archive.namelist()[0].partition("/")[0]
        program = json.loads(archive.read(f"{root}/models/model.json"))
        if (version := program["schema_version"]["major"]) != _SCHEMA:
            raise ExportError(f"it has schema version {version}, and ffnserve reads {_SCHEMA}; {_ADVICE}")
        self._graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
        specs = [next(iter(spec.items())) for spec in signature["input_specs"]]
        inputs = [spec["arg"] for kind, spec in specs if kind == "user_input"]
        outputs = [next(iter(spec)) for spec in signature["output_specs"]]
        if set(outputs) != {"user_output"}:
            raise ExportError("it changes a buffer or an input as it runs; export it in eval mode")
        self._inputs = [each["as_tensor"]["name"] for each in inputs if "as_tensor" in each]
        declared, *_ = tensors = [self._graph["tensor_values"][name] for name in self._inputs]
        self.declare(
            [
                (name, _TYPES.get(each["dtype"], torch.int64), [size.get("as_int") for size in each["sizes"]])
                for name, each in zip(self._inputs, tensors, strict=True)
            ]
        )
        dtype = _TYPES[declared["dtype"]]
        self._out_spec = json.loads(program["graph_module"]["module_call_graph"][0]["signature"]["out_spec"])[1]
        # A program that was saved in 16 bits is served in float32. Any other cast in it stays.
        self._types = {
            number: torch.float32 if each is dtype and dtype.itemsize == 2 else each for number, each in _TYPES.items()
        }
        self.declared_type = self._types[declared["dtype"]]
        if len(self.shape) == 3 and self.shape[1] is None:
            symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", declared["sizes"][1]["as_expr"]["expr_str"])
            if limits := symbol and program["range_constraints"].get(symbol[1]):
                self.declare_lengths(limits["min_val"] or 0, limits["max_val"])
        stored = {
            name: (f"{root}/data/{kind}", entry)
            for kind in ("weights", "constants")
            for name, entry in json.loads(archive.read(f"{root}/data/{kind}/model_{kind}_config.json"))[
                "config"
            ].items()
        }
        self._weight_names: list[str] = []
        for kind, spec in specs:
            if kind in ("parameter", "buffer", "tensor_constant"):
                tensor = _tensor(archive, *stored[spec[f"{kind}_name"]])
                self.register_buffer(
                    f"weight_{len(self._weight_names)}",
                    tensor.to(self.declared_type) if tensor.dtype is dtype else tensor,
                )
                self._weight_names.append(spec["arg"]["name"])
            elif kind != "user_input":
                raise ExportError(f"it takes a {kind}, which is not a tensor; {_ADVICE}")


def _nested(spec: Json, outputs: Iterator[Any]) -> Any:
    """The outputs, in the tuples and dicts in which the module returned them."""
    if spec["type"] is None:
        return next(outputs)
    children, keys = [_nested(child, outputs) for child in spec["children_spec"]], _keys(spec["context"])
    return dict(zip(keys, children, strict=True)) if isinstance(keys, list) else children


def _keys(context: str | None) -> object:
    """A dict's are a list in JSON. A named tuple has only its class's name."""
    return json.loads(context) if isinstance(context, str) and context.startswith("[") else None


def _tensor(archive: zipfile.ZipFile, folder: str, entry: Json) -> Tensor:
    if entry["use_pickle"]:
        raise ExportError(f"it holds pickled objects, which could run code; {_ADVICE}")
    layout, content = entry["tensor_meta"], bytearray(archive.read(f"{folder}/{entry['path_name']}"))
    stored_type = _TYPES[layout["dtype"]]
    values = torch.frombuffer(content, dtype=stored_type) if content else torch.zeros(0, dtype=stored_type)
    sizes, strides = ([number["as_int"] for number in layout[key]] for key in ("sizes", "strides"))
    return values.as_strided(sizes, strides, layout["storage_offset"]["as_int"])


def _run(graph: Json, values: dict[str, Any]) -> list[Any]:
    """`values` has the graph's inputs by name, and gets what each node gives."""
    for node in graph["nodes"]:
        if node["target"] == _WITHOUT_GRADIENTS:
            inner = node["inputs"][1]["arg"]["as_graph"]["graph"]
            given = [_value(each["arg"], values) for each in node["inputs"][2:]]
            results = _run(
                inner, values | {_name(each): value for each, value in zip(inner["inputs"], given, strict=True)}
            )
        elif node["outputs"]:  # A node with no output only checks the sizes and types that the program was saved for.
            result = _call(node["target"], [(each["name"], _value(each["arg"], values)) for each in node["inputs"]])
            results = list(result) if len(node["outputs"]) > 1 else [result]
        else:
            results = []
            if not node["target"].startswith(("torch.ops.aten._assert", "torch.ops.aten.sym_constrain")):
                raise ExportError(f"it calls {node['target']}, which ffnserve does not run from a file; {_ADVICE}")
        for output, result in zip(node["outputs"], results, strict=False):
            if "as_tensors" in output:
                values |= {each["name"]: part for each, part in zip(output["as_tensors"], result, strict=True)}
            elif "as_none" not in output:
                values[_name(output)] = result
    return [_value(output, values) for output in graph["outputs"]]


def _call(target: str, arguments: list[tuple[str, Any]]) -> Any:
    if target in _ARITHMETIC:
        return _ARITHMETIC[target](*(value for _, value in arguments))
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    # These two are the operators that reach files.
    if not target.startswith("torch.ops.aten.") or name in ("from_file", "save") or "__" in overload:
        raise ExportError(f"it calls {target}, which ffnserve does not run from a file; {_ADVICE}")
    function = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if name not in dir(torch.ops.aten) or overload not in getattr(torch.ops.aten, name).overloads() or not function:
        raise ExportError(f"it calls {target}, which this PyTorch does not have")
    # An operator takes every argument by name, except its first.
    return function(*(value for _, value in arguments[:1]), **dict(arguments[1:]))


def _name(argument: Json) -> str:
    content = next(iter(argument.values()))
    return str(content.get("name") or content["as_name"])


def _value(argument: Json, values: dict[str, Any]) -> Any:
    kind, content = next(iter(argument.items()))
    match kind:
        case "as_none":
            return None
        case "name" | "as_name":
            return values[content]
        case "as_float":
            return float(content)  # Infinity is saved as text.
        case "as_floats":
            return [float(number) for number in content]
        case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings":
            return content
        case "as_tensor" | "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return _value(content, values)
        case "as_tensors" | "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
            return [_value(each, values) for each in content]
        case "as_scalar_type":
            return values[_SCALAR_TYPES][content]
        case "as_memory_format":
            return _MEMORY_FORMATS[content]
        case "as_layout":
            return torch.strided
        case "as_device":
            return torch.device("cpu")
    raise ExportError(f"it has an argument of the kind {kind}, which ffnserve does not read; {_ADVICE}")
