"""Writes each expert to a file of its own, and reads it back."""

from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ffnserve_ir.folder.files import read_tensors
from ffnserve_ir.matrix import Array, StoredMatrix, dequantised
from ffnserve_ir.weight_formats import FORMATS, FP32, QUANTISED, WeightFormat
from ffnserve_models import FeedForward, MixtureOfExperts

from .folder import Folder
from .precision import IntegerLinear
from .quantised import quantised_tensors
from .storing import TORCH_TYPES


class ExpertWriter:
    def __init__(self, folder: Folder, precision: WeightFormat) -> None:
        self._folder, self._precision = folder, precision
        # At fp32, these are the formats that have held every matrix so far with no loss, narrowest first.
        self._lossless = [FORMATS["bf16"], FORMATS["fp16"], FP32]
        self._quantised: WeightFormat | None = None

    @property
    def storage(self) -> WeightFormat:
        """How the routed experts were stored."""
        return self._quantised or self._fallback

    @property
    def _fallback(self) -> WeightFormat:
        return self._lossless[0] if self._precision is FP32 else self._precision

    def write(self, mixture: MixtureOfExperts) -> list[str]:
        """The files of the routed experts, and then of any shared ones."""
        files = self._write_quantised(mixture) if self._precision is FP32 else None
        return files or [self._add(self._tensors(expert)) for expert in mixture._every_expert()]

    def _write_quantised(self, mixture: MixtureOfExperts) -> list[str] | None:
        """None unless every routed expert has a checkpoint's codes in the same form, as one kernel needs."""
        files: list[str] = []
        first = None
        for expert in mixture._every_expert():
            if expert is not mixture.shared:
                forms = [_form(linear) for linear in expert.children()]
                first = first or forms
                if forms != first or not all(forms) or forms[0] != forms[-2]:  # The down projection comes last.
                    return None
            files.append(self._add(self._tensors(expert, keeps_codes=True)))
        kinds = [QUANTISED[kind] for form in first or () for kind in form if kind in QUANTISED]
        self._quantised = max(kinds, key=lambda row: row.bits)
        return files

    def _tensors(self, expert: FeedForward, keeps_codes: bool = False) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, linear in expert.named_children():
            assert isinstance(linear, nn.Linear)
            stored = linear.state_dict()
            if self._precision.is_integer:
                stored = IntegerLinear(linear, self._precision, None).state_dict()
            elif keeps_codes and (codes := quantised_tensors(linear)):
                del stored["weight"]
                stored |= codes
            else:
                stored["weight"] = self._narrowed(linear.weight)
            tensors |= {f"{name}.{kind}": tensor.detach().contiguous().clone() for kind, tensor in stored.items()}
        return tensors

    def _add(self, tensors: dict[str, Tensor]) -> str:
        return self._folder.add(".safetensors", lambda path: safetensors.torch.save_file(tensors, path))

    def read(self, name: str, mixture: MixtureOfExperts, d_ff: int) -> FeedForward:
        """The expert as it is stored, in float32. At a 16-bit precision it rounds as a card's arithmetic does."""
        tensors = dequantised(read_tensors(self._folder.path, name))
        expert = mixture._expert_with(_widened(tensors, mixture.d_model, d_ff))
        if self._precision.is_half:
            dtype = TORCH_TYPES[self._precision.name]
            for linear in expert.children():
                linear.register_forward_pre_hook(lambda _, given: given[0].to(dtype).float())
                linear.register_forward_hook(lambda _, __, y: y.to(dtype).float())
        return expert

    def _narrowed(self, weight: Tensor) -> Tensor:
        if self._precision is FP32:
            self._lossless = [row for row in self._lossless if row is FP32 or _holds(row, weight)]
        return weight.to(TORCH_TYPES[self._fallback.name])


def _form(linear: nn.Module) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in (quantised_tensors(linear) or {}).items()}


def _holds(weight_format: WeightFormat, weight: Tensor) -> bool:
    return weight.to(TORCH_TYPES[weight_format.name]).float().equal(weight)


def _widened(tensors: Mapping[str, Array], d_model: int, d_ff: int) -> dict[str, Tensor]:
    state = {}
    for key, tensor in tensors.items():
        name, _, kind = key.partition(".")
        if kind == "weight":
            shape = (d_model, d_ff) if name == "down_proj" else (d_ff, d_model)
            state[key] = torch.from_numpy(StoredMatrix.named(name, tensors, *shape).values())
        elif kind == "bias":
            state[key] = torch.from_numpy(tensor.astype(np.float32))
    return state
