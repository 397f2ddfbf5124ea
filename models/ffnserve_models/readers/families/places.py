"""Finds a model's layers among the names of its tensors."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ..sources.files import CheckpointError
from .family import Config, Family, Projections, Stack, setting


class MlpLocation(NamedTuple):
    prefix: str
    stack: Stack
    projections: Projections  # In a mixture, both are the router, which is where its input goes first.
    is_mixture: bool


class TensorName(NamedTuple):
    """A tensor's name, cut where its layer's own part begins."""

    stack: Stack
    number: int
    prefix: str
    rest: str

    @property
    def layer(self) -> str:
        return f"{self.stack.name}.{self.number}".lstrip(".")


def in_layers(family: Family, tensors: Collection[str]) -> list[TensorName]:
    found, ignored = [], re.compile(family.ignored)
    names = [name for name in tensors if not ignored.match(name)]
    for stack in family.stacks:
        before, after = map(re.escape, stack.path.split("{}"))
        pattern = re.compile(rf"((?:.+\.)?{before}(\d+){after}\.)(.+)")
        matches = filter(None, map(pattern.fullmatch, names))
        found += [TensorName(stack, int(match[2]), match[1], match[3]) for match in matches]
    return found


def locate(family: Family, tensors: Collection[str], label: str) -> dict[str, MlpLocation]:
    """Where each layer is, among these tensor names."""
    routers = [Projections(router, router) for router in (family.mixture.routers if family.mixture else ())]
    endings = ("weight", "weight_packed", "qweight")
    signs = {f"{each.up}.{end}": each for each in (*family.projections, *routers) for end in endings}
    found = [within for within in in_layers(family, tensors) if within.rest in signs]
    places: dict[str, MlpLocation] = {}
    for within in sorted(found, key=lambda within: (family.stacks.index(within.stack), within.number)):
        place = MlpLocation(within.prefix, within.stack, signs[within.rest], signs[within.rest] in routers)
        if (other := places.setdefault(within.layer, place)) != place:
            raise CheckpointError(
                f"{label} holds two FFNs for layer {within.layer}, at {other.prefix}{other.projections.up} and "
                f"{place.prefix}{place.projections.up}; if they belong to two models, save those apart"
            )
    return places


def mlp_modules(place: MlpLocation) -> tuple[str, ...]:
    """The paths of the modules that hold a layer's MLP and nothing else. BERT's second module also holds a norm."""
    first, last = (name.partition(".")[0] for name in (place.projections.up, place.projections.down))
    return (place.prefix + first,) if first == last else (place.prefix + first, place.prefix + place.projections.down)


def as_configured(places: dict[str, MlpLocation], config: Config, label: str) -> dict[str, MlpLocation]:
    """The layers that the config calls for. transformers runs no others, and would make up any that are missing.

    A stack with no layers at all is left out, as when only a model's encoder was saved.
    """
    kept = {}
    for stack in dict.fromkeys(place.stack for place in places.values()):
        count = sum(place.stack == stack for place in places.values())
        depth = setting(stack.described_in(config), stack.depth) or count
        for number in range(depth):
            if (layer := f"{stack.name}.{number}".lstrip(".")) not in places:
                raise CheckpointError(
                    f"{label} should have {depth} layers, but has no FFN that ffnserve knows for layer {layer}; "
                    "check that the config and the weights belong together, and that all of them were copied"
                )
            kept[layer] = places[layer]
    return kept
