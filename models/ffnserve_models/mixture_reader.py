"""Builds a mixture of experts from a transformers checkpoint. Its experts stay on disk until they are asked for."""

from typing import Any

import torch
from torch import Tensor

from .family import Mixture, Projections, Setting
from .feed_forward import FeedForward
from .files import CheckpointError
from .mixture import ExpertsOnDisk, MixtureOfExperts
from .routing import Routing
from .tensors import Tensors, filled

EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_SHARED = Projections("up_proj", "down_proj", gate="gate_proj")


def setting(config: dict[str, Any], value: Any) -> Any:
    """A row's value is a constant, or a Setting that the config may change."""
    return config.get(value.key or "", value.default) if isinstance(value, Setting) else value


class MixtureReader:
    def __init__(self, tensors: Tensors, row: Mixture, prefix: str, router: str, label: str) -> None:
        """`prefix` is the layer's, and `router` is the one of the row's routers that the layer has."""
        self._tensors, self._row, self._label = tensors, row, label
        self._router, self._path = prefix + router, f"{prefix}{router.partition('.')[0]}."
        layouts = [layout for layout in row.experts if self._name(layout.down.format(0), "weight")]
        if not layouts:
            raise CheckpointError(f"{label} has a router, but no experts that we know under {self._path}")
        self._layout = layouts[0]

    def read(self, config: dict[str, Any], activation: str) -> MixtureOfExperts:
        row, tensors, weight = self._row, self._tensors, self._tensors[f"{self._router}.weight"]
        count, d_model = weight.shape
        for key in EXPERT_KEYS:
            if config.get(key) not in (None, count):
                raise CheckpointError(
                    f"{self._label} routes to {count} experts, and its config's {key} is {config[key]}"
                )
        first, shared = self._state(self._layout, 0), self._shared_state(config)
        state = {"router.weight": weight}
        if "up_proj.bias" in first:
            state["router.bias"] = tensors[f"{self._router}.bias"]
        if row.choice_bias:
            state["router.choice_bias"] = tensors[self._path + row.choice_bias]
        if shared and row.shared_gate:
            state["shared_gate.weight"] = tensors[f"{self._path}{row.shared_gate}.weight"]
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
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the config of {self._label} does not make a mixture of experts: {error}") from error
        shapes = {name: tensor.shape for name, tensor in mixture.experts[0].state_dict().items()}

        def read_expert(number: int) -> FeedForward:
            found = self._state(self._layout, number)
            if {name: tensor.shape for name, tensor in found.items()} != shapes:
                raise CheckpointError(f"the tensors of expert {number} of {self._label} do not fit together")
            return mixture._expert_with(found)

        mixture.experts = ExpertsOnDisk(count, read_expert)
        if shared:
            with torch.device("meta"):
                mixture.shared = mixture._new_expert(len(shared["up_proj.weight"]), bias="up_proj.bias" in shared)
        filled(mixture, state | {f"shared.{name}": tensor for name, tensor in shared.items()}, self._label)
        return mixture

    def _routing(self, config: dict[str, Any]) -> Routing:
        row, fields = self._row, dict(self._row.routing)
        if row.methods:
            if (method := str(setting(config, row.method))) not in row.methods:
                raise ValueError(f"its {row.method.key} is {method!r}; supported are {', '.join(row.methods)}")
            fields |= row.methods[method]
        values = {name: setting(config, value) for name, value in fields.items()}
        values["renormalise"] = bool(values.get("renormalise", True))  # A config may say null for false.
        return Routing(**values, choice_bias=bool(row.choice_bias))

    def _shared_state(self, config: dict[str, Any]) -> dict[str, Tensor]:
        if not self._row.shared or not config.get("n_shared_experts", 1):
            return {}
        state = {}
        for module in filter(None, _SHARED):
            stem = f"{self._path}{self._row.shared}.{module}"
            state[f"{module}.weight"] = self._tensors[f"{stem}.weight"]
            if f"{stem}.bias" in self._tensors:
                state[f"{module}.bias"] = self._tensors[f"{stem}.bias"]
        return state if len(state["up_proj.weight"]) else {}

    def _state(self, layout: Projections, number: int) -> dict[str, Tensor]:
        state = {}
        for ours, theirs in layout._asdict().items():
            if ours == "gate" and theirs == layout.up:
                continue
            for kind in ("weight", "bias"):
                if name := self._name(theirs.format(number), kind):
                    tensor = self._tensors[name] if "{}" in theirs else self._tensors.part(name, number)
                    state[f"{ours}_proj.{kind}"] = tensor.t() if self._row.transposed else tensor
                elif kind == "weight":
                    raise CheckpointError(f"{self._label} has no tensor {self._path}{theirs.format(number)}.weight")
        if layout.gate == layout.up:
            for name in [name for name in state if name.startswith("up_")]:
                both = state[name]
                halves = (both[::2], both[1::2]) if self._row.interleaved else both.chunk(2)
                state[name.replace("up_", "gate_")], state[name] = halves
        return {name: tensor.contiguous() for name, tensor in state.items()}

    def _name(self, module: str, kind: str) -> str | None:
        """Stacked experts are often bare parameters, such as down_proj and down_proj_bias."""
        names = (f"{self._path}{module}.{kind}", self._path + module + ("_bias" if kind == "bias" else ""))
        return next((name for name in names if name in self._tensors), None)
