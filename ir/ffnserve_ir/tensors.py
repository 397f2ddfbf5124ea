"""The tensors that a graph's operations name."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from .low_rank import UpdateNames, adapted
from .matrix import Array, Matrix, StoredMatrix, shaped
from .weight_formats import FORMATS, Storage


class Tensors(NamedTuple):
    """Experts are read one at a time. Each method raises ValueError unless the tensor is there, in that shape."""

    own: Mapping[str, Array]
    # It gives None for an expert that is left out, which no row may then choose.
    expert: Callable[[int], Mapping[str, Array] | None] = lambda _: {}
    storage: Storage = "fp32"  # Export writes each expert before it has seen the next, so some may be narrower.
    file: Callable[[str], bytes] = lambda _: b""  # It reads the model of an opaque operation.
    # The checked files that hold each tensor, and the experts. Their names are digests, so they identify the content.
    own_files: Mapping[str, str] = {}
    expert_files: tuple[str, ...] = ()

    def vector(self, name: str, width: int) -> Array:
        return shaped(self.own, name, width)

    def bias(self, name: str | None, width: int) -> Array | None:
        return self.vector(f"{name}.bias", width) if f"{name}.bias" in self.own else None

    def matrix(self, name: str, outputs: int, inputs: int) -> StoredMatrix:
        return StoredMatrix.named(name, self.own, outputs, inputs)

    def adapted(self, name: str, outputs: int, inputs: int) -> tuple[Matrix, Array | None]:
        """A matrix and its bias, with any adapter's update."""
        matrices, names = {name: self.matrix(name, outputs, inputs)}, UpdateNames.of(name)
        if (first := self.own.get(f"{names.a}.weight")) is not None:
            matrices[names.a] = self.matrix(names.a, len(first), inputs)
            matrices[names.b] = self.matrix(names.b, outputs, len(first))
        return adapted(name, self.bias(name, outputs), matrices, self.own)

    def identity(self, name: str, is_routed: bool) -> Hashable | None:
        """Equal wherever the matrix `name` and its bias are the same, in any model. None if that is not known."""
        if is_routed:
            return (self.expert_files, self.storage) if self.expert_files else None
        keys = {key for key in self.own_files if key.rpartition(".")[0] == name}.difference(UpdateNames.of(name))
        return tuple((key, self.own_files[key]) for key in sorted(keys)) or None

    def unbiased_in_experts(self) -> set[str]:
        """The routed matrices that have no bias. All experts have the same tensors."""
        first = self.expert(0) or {}
        names = {key.rpartition(".")[0] for key in first}
        return {name for name in names if f"{name}.bias" not in first}

    def of_expert(self, number: int) -> "ExpertTensors | None":
        found = self.expert(number)
        return None if found is None else ExpertTensors(found, storage=self.storage)


class ExpertTensors(Tensors):
    def matrix(self, name: str, outputs: int, inputs: int) -> StoredMatrix:
        """All experts give theirs in one format."""
        stored, common = super().matrix(name, outputs, inputs), FORMATS.get(self.storage)
        return stored.as_floats(common) if common and not common.is_quantised else stored
