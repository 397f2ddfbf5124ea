"""Feed-forward blocks as ordinary PyTorch modules, and readers that fill them from checkpoints."""

from .feed_forward import Block, FeedForward
from .gmlp import GMLP, SpatialGatingUnit
from .mixture import MixtureOfExperts
from .routing import Routing

__all__ = ["GMLP", "Block", "FeedForward", "MixtureOfExperts", "Routing", "SpatialGatingUnit"]
