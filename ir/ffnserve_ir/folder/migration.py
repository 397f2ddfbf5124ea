"""Opens the folders of formats 1 and 2, by giving their manifests the form of the present one. No file is changed.

A layer of theirs is a chain of ONNX stages, which become opaque operations. Format 2 also has a `formula` for our own
blocks, which becomes a plain graph over the same tensors.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from .. import layers
from ..graph import Graph, GraphBuilder, Hidden
from ..operations import Constant, Linear, Norm, Opaque, Route
from ..routing import Routing
from .files import File
from .tensor_file import map_tensors

Json = dict[str, Any]
_KNOWN = {
    "formula": {
        "activation",
        "gated",
        "input_norm",
        "output_norm",
        "residual",
        "norm_after_residual",
        "coder",
        "clamp",
    },
    "mixture": {"experts", "shared", "top_k", "d_ff", "d_shared", "routing", "quantised"},
}


def migrated(folder: Path, manifest: Json) -> Json:
    return manifest | {"layers": [_layer(folder, manifest, layer) for layer in manifest["layers"]]}


def _layer(folder: Path, manifest: Json, old: Json) -> Json:
    for field, known in _KNOWN.items():
        for unknown in set(old.get(field) or ()) - known:
            raise ValueError(f"its {field} has the unknown setting {unknown}")
    mixture = old.get("mixture") or {}
    files = [*(stage.get("weights") for stage in old["stages"].values()), mixture.get("shared")]
    weights, names = TypeAdapter(list[File]).validate_python(list(filter(None, files))), set[str]()
    for name in weights:
        with suppress(OSError, ValueError):  # Loading the layer names the file that is missing or damaged.
            names |= set(map_tensors(folder / name))
    if old.get("formula"):
        graph = _from_formula(old, names, manifest["precision"])
    else:
        graph = _from_stages(old, names, manifest["kind"] == "sequence")
    if (graph.d_out, graph.d_hidden) != (old["d_out"], old["d_hidden"] or 0):
        raise ValueError(f"the widths of layer {old['name']} do not fit together")
    storage = old.get("storage") or manifest["precision"]
    return old | {"graph": graph, "weights": weights, "experts": mixture.get("experts", []), "storage": storage}


def _from_stages(old: Json, tensors: set[str], is_sequence: bool) -> Graph:
    builder, values, y = GraphBuilder(old["d_in"]), {}, "x"
    for name in old["parts"]["block"]:
        stage, width = old["stages"][name], old[{"pre": "d_in", "up": "d_hidden"}.get(name, "d_out")]
        inputs = (y, "x") if name == "post" else (y,)
        y = values[name] = builder.add(Opaque(stage["graph"], width, stage.get("cpu_graph"), is_sequence), *inputs)
    if "up" not in values:
        return builder.finish(y, None if is_sequence else ("x", y))
    gate = "gate_proj" if any(name.startswith("gate_proj.") for name in tensors) else None
    return builder.finish(
        y, (values.get("pre", "x"), values["down"]), [Hidden(values["up"], "up_proj", gate, "down_proj")]
    )


def _from_formula(old: Json, tensors: set[str], precision: Any) -> Graph:
    formula, mixture, builder = old["formula"], old.get("mixture") or {}, GraphBuilder(old["d_in"])
    coder, clamp = formula.get("coder") or {}, formula.get("clamp")
    activation = layers.Activation(formula["activation"], formula["gated"], clamp and (clamp["alpha"], clamp["limit"]))

    def project(name: str, *inputs: str) -> str:
        if name in ("mlp.router", "mlp.shared_gate", "skip_proj"):
            outputs = old["d_out"] if name == "skip_proj" else len(mixture["experts"]) if name == "mlp.router" else 1
            return builder.add(Linear(name, outputs), *inputs)
        if name == "down_proj":
            return builder.add(Linear(name, old["d_out"], precision), *inputs)
        is_routed = len(inputs) == 2
        outputs = mixture["d_ff" if is_routed else "d_shared"] if mixture else old["d_hidden"]
        return builder.add(Linear(name, outputs, precision, is_routed and mixture["routing"]["weigh_inputs"]), *inputs)

    def vector(name: str, like: str) -> str | None:
        return builder.add(Constant(tensor=name, width=builder.width(like))) if name in tensors else None

    def applied(function: str, x: str, name: str) -> str:
        return builder.apply(function, x, other) if (other := vector(name, x)) else x

    def norm(name: str, x: str) -> str:
        return builder.add(Norm(**formula[name], weight=name), x) if formula.get(name) else x

    x, restore = layers.coder_normalisation(builder, norm("input_norm", "x"), coder.get("normalisation", "none"))
    x = applied("sub", x, "centre")
    if mixture:
        rule = Routing(**mixture["routing"])
        route = Route(mixture["top_k"], rule, "mlp.router.choice_bias" if rule.choice_bias else None)
        has_gate = "mlp.shared_gate.weight" in tensors
        inner, hidden = layers.mixture(builder, x, route, activation, project, bool(mixture["d_shared"]), has_gate)
    else:
        found = layers.neurons(builder, activation, project, x)
        threshold = vector("threshold", found.value)
        value = layers.sparse(builder, found.value, threshold, coder.get("keep", 0), coder.get("groups", 1))
        inner, hidden = project("down_proj", value), [Hidden(value, found.up, found.gate, found.down)]
    y = restore(inner) if coder.get("undo") else inner
    y = applied("mul", y if formula.get("norm_after_residual") else norm("output_norm", y), "layer_scale")
    if "skip_proj.weight" in tensors:
        y = builder.apply("add", y, project("skip_proj", "x"))
    if formula.get("residual"):
        y = builder.apply("add", "x", y)
    y = applied("mul", norm("output_norm", y) if formula.get("norm_after_residual") else y, "output_scale")
    return builder.finish(y, (x, inner), hidden)
