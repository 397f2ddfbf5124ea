"""Builds a mixture of experts from a transformers checkpoint. Its experts stay on disk until they are asked for."""

import torch
from torch import nn

from ffnserve_ir.routing import Routing

from ..blocks.feed_forward import FeedForward
from ..blocks.matrices import Matrix, scaled, widened
from ..blocks.mixture import ExpertsOnDisk, MixtureOfExperts
from .families.family import Config, Mixture, Projections, setting
from .families.table import EXPERT_KEYS
from .filling import filled
from .layer_tensors import LayerTensors
from .sources.files import CheckpointError


class MixtureReader:
    def __init__(self, tensors: LayerTensors, row: Mixture, router: str, label: str) -> None:
        """`router` is the one of the row's routers that the layer has."""
        self._tensors, self._row, self._label = tensors, row, label
        self._router, self._path = router, f"{router.partition('.')[0]}." if row.has_module else ""
        layouts = [layout for layout in row.experts if tensors.has_linear(self._path + layout.up.format(0))]
        if not layouts:
            raise CheckpointError(
                f"{label} has a router, but no experts that we know under {tensors.prefix}{self._path}"
            )
        self._layout, self._is_stacked = layouts[0], "{}" not in layouts[0].down
        self._is_transposed = bool(row.transposed) and self._is_stacked
        self._scales = tensors[self._path + row.expert_scales] if row.expert_scales else None

    def read(self, config: Config, activation: str, shared_bias: bool, eps: float) -> MixtureOfExperts:
        row, tensors = self._row, self._tensors
        weight, bias = tensors.linear(self._router, row.bias)
        count, d_model = weight.shape
        for key in EXPERT_KEYS:
            if config.get(key) not in (None, count):
                raise CheckpointError(
                    f"{self._label} routes to {count} experts, and its config's {key} is {config[key]}"
                )
        if self._scales is not None and self._scales.shape != (count,):
            raise CheckpointError(f"{self._label} has {count} experts, and {self._scales.numel()} scales for them")
        if row.transposed is None and self._is_stacked:
            self._is_transposed = self._has_inputs_first(d_model)
        first, shared = self._state(0), self._shared_state(config, shared_bias)
        self._claim_experts(count)
        state: dict[str, Matrix] = {"router.weight": widened(weight)}
        if bias is not None:
            state["router.bias"] = bias
        if row.choice_bias:
            state["router.choice_bias"] = tensors[self._path + row.choice_bias]
        if shared and row.shared_gate:
            state["shared_gate.weight"] = widened(tensors.linear(self._path + row.shared_gate, has_bias=False)[0])
        for place, name in row.norms.items():  # The router's input is also divided by the root of its width.
            state[f"norms.{place}.weight"] = tensors[self._path + name] * (
                d_model**-0.5 if place == "router_input" else 1
            )
        try:
            with torch.device("meta"):
                mixture = MixtureOfExperts(
                    *(d_model, len(first["up_proj.weight"]), count, setting(config, row.top_k), activation),
                    routing=self._routing(config),
                    bias="router.bias" in state,
                    d_shared=len(shared["up_proj.weight"]) if shared else 0,
                    shared_gate="shared_gate.weight" in state,
                    clamp=row.clamp and (float(setting(config, row.clamp[0])), float(setting(config, row.clamp[1]))),
                )
                mixture.norms.update({place: nn.RMSNorm(d_model, eps) for place in row.norms})
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the config of {self._label} does not make a mixture of experts: {error}") from error
        shapes = {name: tensor.shape for name, tensor in mixture.experts[0].state_dict().items()}

        def read_expert(number: int) -> FeedForward:
            found = self._state(number)
            if {name: tensor.shape for name, tensor in found.items()} != shapes:
                raise CheckpointError(f"the tensors of expert {number} of {self._label} do not fit together")
            return mixture._expert_with(found)

        mixture.experts = ExpertsOnDisk(count, read_expert)
        if shared:
            with torch.device("meta"):
                mixture.shared = mixture._new_expert(len(shared["up_proj.weight"]), bias="up_proj.bias" in shared)
        filled(mixture, state | {f"shared.{name}": tensor for name, tensor in shared.items()}, self._label)
        return mixture

    def _routing(self, config: Config) -> Routing:
        row, fields = self._row, dict(self._row.routing)
        if row.methods:
            if (method := str(setting(config, row.method))) not in row.methods:
                raise ValueError(f"its {row.method.key} is {method!r}; supported are {', '.join(row.methods)}")
            fields |= row.methods[method]
        values = {name: setting(config, value) for name, value in fields.items()}
        values["renormalise"] = bool(values.get("renormalise", True))  # A config may say null for false.
        return Routing(**values, choice_bias=bool(row.choice_bias))

    def _shared_state(self, config: Config, has_bias: bool) -> dict[str, Matrix]:
        if not self._row.shared:
            return {}
        modules = Projections(*(self._path + name for name in self._row.shared if name))
        # With n_shared_experts of 0, a checkpoint has either no shared experts or ones of no width.
        if not (config.get("n_shared_experts", 1) or self._tensors.has_linear(modules.up)):
            return {}
        state = self._tensors.projections(modules, has_bias)
        if len(state["up_proj.weight"]) and not config.get("n_shared_experts", 1):
            raise CheckpointError(f"{self._label} has shared experts, and its config's n_shared_experts says not")
        return state if len(state["up_proj.weight"]) else {}

    def _modules(self, number: int) -> Projections:
        return Projections(*(self._path + name.format(number) for name in self._layout if name))

    def _state(self, number: int) -> dict[str, Matrix]:
        row, expert = self._row, number if self._is_stacked else None
        state = self._tensors.projections(self._modules(number), row.bias, self._is_transposed, expert, row.interleaved)
        if self._scales is not None:
            state["down_proj.weight"] = scaled(state["down_proj.weight"], float(self._scales[number]))
        return state

    def _has_inputs_first(self, d_model: int) -> bool:
        """transformers takes each stacked tensor as [out, in] if its shape allows that."""
        up, down = (self._tensors.linear(name or "", self._row.bias, expert=0)[0] for name in self._modules(0)[:2])
        if (up.shape[1] != d_model) != (down.shape[0] != d_model):
            raise CheckpointError(
                f"{self._label} has experts with square matrices, whose shapes do not tell inputs from outputs; "
                "save the model with save_original_format=False"
            )
        return up.shape[1] != d_model

    def _claim_experts(self, count: int) -> None:
        """Marks the experts' tensors, which are read later, so that missing and unused tensors are found now."""
        for number in range(0 if self._is_stacked else count):
            for module in filter(None, self._modules(number)):
                self._tensors.claim(module, self._row.bias)
                if self._tensors.is_adapted(module):  # Only merging shows which of the adapter's tensors are used.
                    self._tensors.linear(module, self._row.bias)
