"""The tensors that a graph's operations name."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .matrix import Array, StoredMatrix, shaped
from .weight_formats import FORMATS, Storage


class Tensors(NamedTuple):
    """Experts are read one at a time. Each method raises ValueError unless the tensor is there, in that shape."""

    own: Mapping[str, Array]
    # It gives None for an expert that is left out, which no row may then choose.
    expert: Callable[[int], Mapping[str, Array] | None] = lambda _: {}
    storage: Storage = "fp32"  # Export writes each expert before it has seen the next, so some may be narrower.
    file: Callable[[str], bytes] = lambda _: b""  # It reads the model of an opaque operation.

    def vector(self, name: str, width: int) -> Array:
        return shaped(self.own, name, width)

    def bias(self, name: str | None, width: int) -> Array | None:
        return self.vector(f"{name}.bias", width) if f"{name}.bias" in self.own else None

    def matrix(self, name: str, outputs: int, inputs: int) -> StoredMatrix:
        return StoredMatrix.named(name, self.own, outputs, inputs)

    def of_expert(self, number: int) -> "ExpertTensors | None":
        found = self.expert(number)
        return None if found is None else ExpertTensors(found, storage=self.storage)


class ExpertTensors(Tensors):
    def matrix(self, name: str, outputs: int, inputs: int) -> StoredMatrix:
        """All experts give theirs in one format."""
        stored, common = super().matrix(name, outputs, inputs), FORMATS.get(self.storage)
        return stored.as_floats(common) if common and not common.group else stored
