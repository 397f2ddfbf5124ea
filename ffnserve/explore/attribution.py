"""Total effects: how much each neuron, at each token, matters to a logit once all later layers have had their say."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..offloading.api import remote_of

TOP_K = 12


class Site(NamedTuple):
    """One neuron at one token."""

    layer: str
    neuron: int
    position: int


def centred_logit(model: Any, ids: list[int], target: int) -> Tensor:
    """The target's logit after the last token, less the mean logit, which moves no probability."""
    logits: Tensor = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]
    return logits[target] - logits.mean()


@torch.no_grad()
def silenced_logit(model: Any, ids: list[int], target: int, site: Site) -> float:
    with remote_of(model).edit(site.layer, scale={site.neuron: 0.0}, positions=[site.position]):
        return float(centred_logit(model, ids, target))


class Attributions:
    """Activation times gradient, for the `TOP_K` neurons of largest size in each layer at each token."""

    def __init__(self, model: Any, ids: list[int], target: int) -> None:
        remote = remote_of(model)
        with torch.enable_grad(), remote.record(top_k=TOP_K, by="attribution") as seen:
            logit = centred_logit(model, ids, target)
            torch.autograd.backward(logit)
        self.logit = float(logit.detach())
        self._layers = {layer: (seen[layer].indices[0], seen[layer].values[0]) for layer in remote.layers}

    def cells(self) -> dict[str, list[float]]:
        """Each layer's sum at each token. All neurons would sum to zero wherever a norm follows the MLP."""
        return {layer: values.sum(1).tolist() for layer, (_, values) in self._layers.items()}

    def strongest(self, layer: str | None, position: int | None) -> list[tuple[Site, float]]:
        """The `TOP_K` of largest size, in falling order. None stands for any layer, or any position."""
        found = [
            (Site(name, neuron, place), value)
            for name, (indices, values) in self._layers.items()
            if layer in (None, name)
            for place in (range(len(values)) if position is None else [position])
            for neuron, value in zip(indices[place].tolist(), values[place].tolist(), strict=True)
            if value
        ]
        largest = sorted(found, key=lambda each: -abs(each[1]))[:TOP_K]
        return sorted(largest, key=lambda each: -each[1])
