"""The direct way from an FFN's output to the logits: along the residual stream, and through the output matrix.

A norm on the way divides by the size of its input. With that divisor held at the value that it had on the text, the
whole way is linear, so a logit splits exactly into what each layer and each neuron adds to it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ffnserve_models.readers.families.family import Family, setting
from ffnserve_models.readers.families.places import in_layers


class Scaling(NamedTuple):
    """Takes the mean out of a vector if `centres`, and then multiplies it by `gain`."""

    gain: Tensor | float
    centres: bool = False


class Readout:
    def __init__(self, model: Any, family: Family, mlp_paths: dict[str, str]) -> None:
        """`mlp_paths` says where each layer's MLP is among the model's modules, in the order of the layers."""
        config = model.config.get_text_config()
        self._family, self._config = family, config.to_dict()
        # Cohere multiplies its logits, and Granite and MiniCPM divide theirs.
        self._logit_scale = (getattr(config, "logit_scale", None) or 1.0) / getattr(config, "logits_scaling", 1.0)
        places = in_layers(family, mlp_paths.values())
        self._layers: dict[str, nn.Module] = {place.layer: model.get_submodule(place.prefix[:-1]) for place in places}
        above_layers = places[0].prefix.rpartition(places[0].stack.path.partition("{")[0])[0]
        self.final_norm: nn.Module = model.get_submodule(f"{above_layers}{family.final_norm}")
        self._matrix: Tensor = model.get_output_embeddings().weight.detach()
        # Adding the same amount to every logit changes no probability, so logits are measured from their mean.
        self._mean_row: Tensor = self._matrix.mean(0)

    def scalings(self, layer: str, output: Tensor, final: Tensor) -> list[Scaling]:
        """`output` is what the layer's MLP gave for a token, and `final` what the final norm took. Both: [d_model]"""
        family, config, scalings = self._family, self._config, []
        if family.output_norm:
            scalings.append(self._held(self._layers[layer].get_submodule(family.output_norm), output))
        if family.residual_scale:
            scalings.append(Scaling(float(setting(config, family.residual_scale))))
        names = list(self._layers)
        for later in names[names.index(layer) :]:  # Gemma 4 scales the whole stream at the end of each layer.
            scalings.append(Scaling(getattr(self._layers[later], "layer_scalar", 1.0)))
        return [*scalings, self._held(self.final_norm, final), Scaling(self._logit_scale)]

    def direction(self, scalings: list[Scaling], token: int) -> Tensor:
        """[d_model]. Its product with anything that the MLP writes is what that adds to the token's logit."""
        vector: Tensor = self._matrix[token] - self._mean_row
        for gain, centres in reversed(scalings):
            vector = vector * gain
            vector = vector - vector.mean() if centres else vector
        return vector

    def logits(self, scalings: list[Scaling], written: Tensor) -> Tensor:
        """[d_model] -> [vocabulary]"""
        for gain, centres in scalings:
            written = (written - written.mean() if centres else written) * gain
        return self._matrix @ written - self._mean_row @ written

    def _held(self, norm: nn.Module, given: Tensor) -> Scaling:
        centres, weight = self._family.norm == "layer", getattr(norm, "weight", None)
        gain = 1.0 if weight is None else weight.detach() + self._family.norm_offset
        spread = (given - given.mean() if centres else given).square().mean()
        return Scaling(gain * torch.rsqrt(spread + float(setting(self._config, self._family.eps))), centres)
