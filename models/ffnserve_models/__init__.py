"""Feed-forward blocks as ordinary PyTorch modules, and readers that fill them from checkpoints."""

from .feed_forward import Block, FeedForward
from .gmlp import GMLP, SpatialGatingUnit

__all__ = ["GMLP", "Block", "FeedForward", "SpatialGatingUnit"]
