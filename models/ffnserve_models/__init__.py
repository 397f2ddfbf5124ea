"""Feed-forward blocks as ordinary PyTorch modules, and readers that fill them from checkpoints."""

from ffnserve_ir.routing import Routing

from .blocks.feed_forward import Block, FeedForward
from .blocks.gmlp import GMLP, SpatialGatingUnit
from .blocks.mixture import MixtureOfExperts

__all__ = ["GMLP", "Block", "FeedForward", "MixtureOfExperts", "Routing", "SpatialGatingUnit"]
