"""The weights that belong to single neurons."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from ffnserve_ir.folder.manifest import Layer
from ffnserve_ir.matrix import Array, Matrix, StoredMatrix, shaped


class NeuronWeights(NamedTuple):
    """Neuron i reads by row i of `up` and of `gate`, and writes by column i of `down`."""

    up: Matrix
    up_bias: Array | None
    gate: Matrix | None
    gate_bias: Array | None
    down: Matrix

    @classmethod
    def stored(cls, spec: Layer, d_hidden: int, tensors: Mapping[str, Array]) -> Self:
        """Raises ValueError if the projections are not plain matrices."""

        def projection(name: str) -> tuple[Matrix, Array | None]:
            bias = shaped(tensors, f"{name}.bias", d_hidden) if f"{name}.bias" in tensors else None
            return StoredMatrix.named(name, tensors, d_hidden, spec.d_in), bias

        up, up_bias = projection("up_proj")
        is_gated = any(name.startswith("gate_proj.") for name in tensors)
        gate, gate_bias = projection("gate_proj") if is_gated else (None, None)
        return cls(up, up_bias, gate, gate_bias, StoredMatrix.named("down_proj", tensors, spec.d_out, d_hidden))
