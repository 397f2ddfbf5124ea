"""One layer's tensors, by their names within it. Quantisation is undone and an adapter applied as they are read."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ..blocks.matrices import Matrix, widened
from .adapters.lora import Adapter
from .families.family import Projections
from .quantisation.scheme import ACTIVATION_TENSORS, Scheme
from .sources.files import CheckpointError
from .sources.tensors import Tensors

_OLD_NAMES = {"weight": "gamma", "bias": "beta"}


class LayerTensors:
    def __init__(
        self, tensors: Tensors, prefix: str, scheme: Scheme | None, adapter: Adapter | None, adapted: Mapping[str, str]
    ) -> None:
        """`adapted` has the adapter's name for each module of this layer that it has tensors for."""
        self._tensors, self.prefix, self._scheme = tensors, prefix, scheme
        self._adapter, self._adapted = adapter, adapted

    def __getitem__(self, name: str) -> Tensor:
        """A tensor that is never quantised, in float32."""
        stored, replacement = self._tensors[self._stored_name(name)], self._replacement(name)
        return stored if replacement is None else replacement

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def has_linear(self, module: str) -> bool:
        return self._stem(module) is not None

    def linear(
        self, module: str, has_bias: bool, transposed: bool = False, expert: int | None = None
    ) -> tuple[Matrix, Tensor | None]:
        """Its weight [outputs, inputs] and its bias. With `expert`, its tensors have one more axis in front."""
        stem, bias_name = self.claim(module, has_bias)
        matrix, bias = self._matrix(stem, expert), None
        if (whole := self._replacement(f"{module}.weight")) is not None:
            matrix = whole
        if transposed and not (isinstance(matrix, StoredMatrix) and self._scheme and self._scheme.outputs_first):
            matrix = widened(matrix).T
        if bias_name:
            bias = self._floats(bias_name, expert)
            if (replacement := self._replacement(f"{module}.bias")) is not None:
                bias = replacement
        if self._adapter and self._adapter.changes(theirs := self._adapted.get(module, "")) and expert is None:
            low_rank, bias = self._adapter.applied(theirs, widened(matrix), bias)
            matrix = low_rank if whole is None else low_rank.merged
        return matrix, bias

    def claim(self, module: str, has_bias: bool) -> tuple[str, str | None]:
        """Counts a linear layer's tensors as understood. It gives the start of its weight's names, and its bias's."""
        if (stem := self._stem(module)) is None:
            raise CheckpointError(f"{self._tensors.label} has no tensor {self.prefix}{module}.weight")
        # Stacked experts are often bare parameters, such as down_proj and down_proj_bias.
        start = stem.removesuffix("weight") if stem.endswith(".weight") else f"{stem}_"
        bias = f"{start}bias" if has_bias and f"{start}bias" in self._tensors else None
        self._tensors.used.update(self._parts(stem).values() or [stem])
        if has_bias:
            self._tensors.used.add(f"{start}bias")
        if self._scheme:
            self._tensors.used.update(start + name for name in ACTIVATION_TENSORS)
            # AutoGPTQ writes a bias of zeros where the model has none.
            if not has_bias and f"{start}bias" in self._tensors and self._tensors[f"{start}bias"].any():
                raise CheckpointError(f"{self._tensors.label} has {start}bias, which its config does not call for")
        return stem, bias

    def projections(
        self,
        names: Projections,
        has_bias: bool,
        transposed: bool = False,
        expert: int | None = None,
        interleaved: bool = False,
    ) -> dict[str, Matrix]:
        """A FeedForward's state. If any projection has a bias, the others get one of zeros."""
        read = {module: self.linear(module, has_bias, transposed, expert) for module in dict.fromkeys(names) if module}
        state: dict[str, Matrix] = {}
        for role, module in names._asdict().items():
            if module is None:
                continue
            (matrix, bias), rows = read[module], slice(None)
            if role != "down" and names.gate == names.up:
                side, half = int(role == "up"), len(matrix) // 2
                rows = slice(side, None, 2) if interleaved else slice(half, None) if side else slice(half)
            state[f"{role}_proj.weight"] = matrix[rows]
            if any(other is not None for _, other in read.values()):
                state[f"{role}_proj.bias"] = (torch.zeros(len(matrix)) if bias is None else bias)[rows]
        return state

    def is_adapted(self, module: str) -> bool:
        return module in self._adapted

    def refuse_unused(self, modules: Iterable[str]) -> None:
        """Every tensor within these modules must have been read or claimed by now, the adapter's too."""
        within = re.compile(rf"({'|'.join(map(re.escape, modules))})(\.|$)")
        ours = (name for name in self._tensors.locations if name.startswith(self.prefix))
        self._tensors.refuse_unused(name for name in ours if within.match(name, len(self.prefix)))
        if self._adapter:
            starts = tuple(f"{theirs}." for module, theirs in self._adapted.items() if within.match(module))
            names = self._adapter.names
            self._adapter.tensors.refuse_unused(names[name] for name in names if name.startswith(starts))

    def _stored_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        old = f"{self.prefix}{module}.{_OLD_NAMES.get(kind)}"
        return old if old in self._tensors else self.prefix + name

    def _replacement(self, name: str) -> Tensor | None:
        """An adapter may hold whole tensors too."""
        module, _, kind = name.rpartition(".")
        if self._adapter is None or module not in self._adapted:
            return None
        return self._adapter.tensor(f"{self._adapted[module]}.{kind}")

    def _stem(self, module: str) -> str | None:
        stems = (f"{self.prefix}{module}.weight", self.prefix + module)
        return next((stem for stem in stems if stem in self._tensors or self._parts(stem)), None)

    def _parts(self, stem: str) -> dict[str, str]:
        return self._scheme.names(stem, self._tensors.locations) if self._scheme else {}

    def _matrix(self, stem: str, expert: int | None) -> Matrix:
        names, tensors = self._parts(stem), self._tensors
        if not (self._scheme and names):
            return tensors.matrix(stem, expert)
        parts = {ending: tensors.as_stored(name, expert) for ending, name in names.items() if name in tensors}
        try:
            return self._scheme.read(parts)
        except KeyError as error:
            raise CheckpointError(f"{tensors.label} has no tensor {names[error.args[0]]}") from None
        except (ValueError, RuntimeError) as error:
            raise CheckpointError(f"{stem} of {tensors.label} cannot be widened: {error}") from error

    def _floats(self, name: str, expert: int | None) -> Tensor:
        return self._tensors.widened(name, self._tensors.as_stored(name, expert))
