"""One FFN layer in a LocalClient, and how far each of its neurons writes along a direction."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from ffnserve_server.engine import LoadedLayer

from ..client.local_client import LocalClient
from ..client.transports.in_process import InProcessTransport

# What one activation is raised by to measure its effect. It is large so that rounding in the output hardly counts.
_PROBE = 1024.0


def _loaded(client: LocalClient, model: str, layer: str) -> LoadedLayer:
    """No method of a client gives a whole matrix, so this reaches the engine behind it."""
    return cast(InProcessTransport, client._transport).open().service.model(model).layer(model, layer)


class ServedLayer:
    def __init__(self, client: LocalClient, model: str, name: str) -> None:
        self._client, self._model, self.name = client, model, name
        self._loaded = _loaded(client, model, name)
        self.mixture, self.d_hidden = self._loaded.spec.mixture, self._loaded.spec.d_hidden or 0

    def output(self, x: Tensor, edit: dict[int, float] | None = None) -> Tensor:
        """[d_model] -> [d_model]"""
        y: Tensor = self._client.transform(self._model, x[None], self.name, "mlp", edit=edit)
        return y[0]

    def activations(self, x: Tensor, neurons: list[int]) -> Tensor:
        """[tokens, d_model] -> [tokens, neurons]"""
        values: Tensor = self._client.neurons(self._model, x, self.name, "mlp", neurons=neurons).values
        return values

    def experts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, d_model] -> the experts and their weights, each [tokens, top_k]"""
        return self._client.experts(self._model, x, self.name, "mlp")

    def writes(self, neuron: int) -> Tensor:
        """[d_model]"""
        return torch.tensor(self._client.neuron(self._model, neuron, self.name)["writes"])

    def expert_of(self, neuron: int) -> int | str | None:
        if self.mixture is None:
            return None
        expert, _ = self.mixture.locate(neuron)
        return expert if expert < self.mixture.experts else "shared"

    def pushes(self, x: Tensor, direction: Tensor) -> tuple[list[int], Tensor, Tensor]:
        """The neurons that the token `x` uses, their activations, and what each writes along `direction`."""
        neurons, reaches = list[int](), list[Tensor]()
        for expert, weight in self._weights_of_experts(x).items():
            reach = weight * self._reach(expert, direction)
            first = expert * self.mixture.d_ff if self.mixture else 0
            neurons += range(first, first + len(reach))
            reaches.append(reach)
        activations = self.activations(x[None], neurons)[0]
        return neurons, activations, activations * torch.cat(reaches)

    def _reach(self, expert: int, direction: Tensor) -> Tensor:
        """[d_model] -> [the expert's neurons]. The down projection is read by rows, since it may be packed."""
        down = self._loaded.neuron_weights(expert).down
        total = np.zeros_like(down.row(0))
        for row, along in enumerate(direction.tolist()):
            total += along * down.row(row)
        return torch.from_numpy(total)

    def _weights_of_experts(self, x: Tensor) -> dict[int, float]:
        """What each expert's output is multiplied by, for one token. A dense layer is one expert."""
        if self.mixture is None:
            return {0: 1.0}
        chosen, weights = self.experts(x[None])
        if self.mixture.routing.weigh_inputs:  # The weights are then part of the activations already.
            weights = torch.ones_like(weights)
        found = dict(zip(chosen[0].tolist(), weights[0].tolist(), strict=True))
        if self.mixture.d_shared:
            found[self.mixture.experts] = self._shared_weight(x, self.d_hidden - self.mixture.d_shared)
        return found

    def _shared_weight(self, x: Tensor, first: int) -> float:
        """The shared experts may have a gate, which the router does not report, so one of their neurons is tried."""
        for neuron in range(first, self.d_hidden):
            if (writes := self.writes(neuron)).any():
                change = self.output(x, {neuron: _PROBE}) - self.output(x, {neuron: 0.0})
                return float(change @ writes / (writes @ writes)) / _PROBE
        return 0.0
